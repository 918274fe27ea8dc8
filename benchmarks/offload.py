"""A video model of 8.3 GiB, streamed by mmgp and by its peers."""

import functools
import hashlib
import statistics
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import cpu_offload
from diffusers import WanTransformer3DModel

import mmgp
from benchmarks import workloads
from benchmarks.harness import Bench, give_all_back, gpu_seconds, print_table, resident_ram
from mmgp.sizes import GIB

FRAMES = {1560: 1, 7800: 5, 20280: 13}  # This maps tokens to frames.
ALTERNATING = (1560, 1560, 20280, 1560, 7800, 20280, 7800, 1560, 20280)
SMALL_GPU = 8 * GIB
LEAST_MB = 1
PRELOAD = "mmgp, preload in 8 GiB"
WARM_UPS = {PRELOAD: 9, "diffusers, leaf level": 2}  # The first forgets the larger sizes, the second traces the order.

_prepared: dict[str, Any] = {}


def _groups(model: Any, **options: Any) -> None:
    model.enable_group_offload(torch.device("cuda"), torch.device("cpu"), use_stream=True, **options)


_ours = functools.partial(mmgp.offload.profile, verboseLevel=0)

# The allocator, and how a model on the CPU is set up.
METHODS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "resident": ("default", lambda model: model.cuda()),
    "diffusers, leaf level": ("default", lambda model: _groups(model, offload_type="leaf_level")),
    "diffusers, block level": ("default", lambda model: _groups(model, num_blocks_per_group=1)),
    "accelerate": ("default", lambda model: cpu_offload(model, torch.device("cuda"))),
    "mmgp, least budget": ("mmgp", lambda model: _ours(model, 2, budgets=LEAST_MB)),
    "mmgp, least budget, PyTorch's allocator": ("default", lambda model: _ours(model, 2, budgets=LEAST_MB)),
    "mmgp, 420 MB": ("mmgp", lambda model: _ours(model, 2, budgets=420)),
    "mmgp, default budget": ("mmgp", lambda model: _ours(model, 2, autoPreload=False)),
    "mmgp, least budget, ring alone": ("mmgp", lambda model: _ours(model, 5, budgets=LEAST_MB)),
    PRELOAD: ("mmgp", lambda model: _ours(model, 2)),
}


def build() -> Any:
    return workloads.build(lambda: WanTransformer3DModel(num_attention_heads=40, ffn_dim=13824, num_layers=12)).eval()


def copy_rate() -> float:
    """Bytes a second from pinned RAM, at best."""
    source, target = mmgp.pinned.empty(GIB, torch.uint8), torch.empty(GIB, dtype=torch.uint8, device="cuda")
    return GIB / min(gpu_seconds(lambda: target.copy_(source, non_blocking=True)) for _ in range(9))


@torch.inference_mode()
def steps(model: Any, tokens: int, warm_ups: int, rounds: int) -> dict[str, Any]:
    """The peak includes the warm-ups."""
    torch.manual_seed(tokens)
    inputs = workloads.noise(1, 16, FRAMES[tokens], 60, 104), torch.tensor([500]).cuda(), workloads.noise(1, 512, 4096)
    outputs: list[torch.Tensor] = []

    def step() -> None:
        outputs[:] = [model(*inputs).sample]

    times = [gpu_seconds(step) for _ in range(warm_ups + rounds)][warm_ups:]
    digest = hashlib.sha256(outputs[0].float().cpu().numpy().tobytes()).hexdigest()
    return {"seconds": times, "reserved": torch.cuda.max_memory_reserved(), "digest": digest}


def prepare() -> None:
    """Leaves a model on the CPU, where each method finds it."""
    _prepared["model"] = build().cpu()
    give_all_back()


def measure(method: str, rounds: int) -> dict[str, Any]:
    model, managers = _prepared.pop("model"), list[Any]()
    nbytes = sum(each.nbytes for each in model.parameters())
    with watching_ram() as samples:
        set_up = gpu_seconds(lambda: managers.append(METHODS[method][1](model)))
    result = {"weights": nbytes, "set-up": set_up, "ram": 1 + (max(samples) - samples[0]) / nbytes}
    if method == PRELOAD:  # This runs first, so that each larger size is unexpected.
        result["alternating"] = [(str(tokens), steps(model, tokens, 0, 1)) for tokens in ALTERNATING]
    for tokens in FRAMES:
        give_all_back()
        result[str(tokens)] = steps(model, tokens, WARM_UPS.get(method, 1), rounds)
    return result


def compare(bench: Bench) -> dict[str, Any]:
    bench.run_in_all(clean_up)
    rate, results = bench.run("default", copy_rate), {}
    for method, (allocator, _) in METHODS.items():
        bench.run(allocator, prepare)
        with bench.card.shrinkable():
            if method == PRELOAD:
                bench.card.shrink_to(SMALL_GPU)
            results[method] = bench.run(allocator, measure, method, bench.rounds)
        bench.run(allocator, clean_up)
        results[method]["bus afterwards"] = bench.run("default", copy_rate)  # A shared host's rate varies.
    report(results, rate)
    return {"bytes a second": rate, **results}


def report(results: dict[str, Any], rate: float) -> None:
    resident, sizes = results["resident"], [str(tokens) for tokens in FRAMES]
    limits = {size: max(statistics.median(resident[size]["seconds"]), resident["weights"] / rate) for size in sizes}

    def cell(size: str, run: dict[str, Any]) -> str:
        seconds, note = (
            statistics.median(run["seconds"]),
            "" if run["digest"] == resident[size]["digest"] else ", DIFFERS",
        )
        return f"{seconds * 1e3:.0f} ({seconds / limits[size]:.2f}), {run['reserved'] / GIB:.2f}{note}"

    print_table(
        f"Milliseconds a step (over the limit), and peak GiB reserved. Pinned RAM copies at {rate / 1e9:.1f} GB/s",
        ["tokens", *sizes, "set-up: s, peak RAM over the weights"],
        [
            ["the limit", *(f"{limits[size] * 1e3:.0f}" for size in sizes), ""],
            *(
                [method, *(cell(size, runs[size]) for size in sizes), f"{runs['set-up']:.1f}, {runs['ram']:.2f}"]
                for method, runs in results.items()
            ),
        ],
    )
    print("The bus after each, in GB/s:", *(f"{runs['bus afterwards'] / 1e9:.1f}" for runs in results.values()))
    print(
        "Sizes that alternate:",
        "; ".join(f"{size}: {cell(size, run)}" for size, run in results[PRELOAD]["alternating"]),
    )


def clean_up() -> None:
    give_all_back()
    torch._C._host_emptyCache()


@contextmanager
def watching_ram() -> Iterator[list[int]]:
    samples, stop = [resident_ram()], threading.Event()

    def watch() -> None:
        while not stop.wait(0.005):
            samples.append(resident_ram())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        stop.set()
        watcher.join()
