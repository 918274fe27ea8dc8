"""The real workloads in a GPU that is too small for them, under in-place spill."""

import statistics
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch

import mmgp
from benchmarks import models, workloads
from benchmarks.harness import ALLOCATORS, Bench, give_all_back, print_table
from mmgp._install.installation import INSTALLATION
from mmgp.native import abi
from mmgp.sizes import GIB, MIB

SHARES = (1.0, 0.9, 0.75, 0.6)
COMPARED_AT = 0.9
HEADROOM = 256 * MIB
POLICIES = {"mmgp": abi.Spill.AHEAD, "shortfall only": abi.Spill.SHORTFALL, "newest whole": abi.Spill.WHOLE}


def _run(name: str, policy: str) -> models.Run:
    """From an empty cache, so it also pays for pinning its RAM."""
    warnings.filterwarnings("ignore", "GPU . is full")
    if INSTALLATION.core is not None:
        INSTALLATION.core.pressure.set_spill(POLICIES[policy])
    peaks: list[int] = []
    run = models.run(name, after=lambda: peaks.append(mmgp.allocator.stats()["peak_spill_reserved"]))
    INSTALLATION.set_spill(False)
    return {**run, "in_ram": max(peaks, default=0)}


def measure(bench: Bench, name: str, cases: Sequence[tuple[float, str]]) -> dict[str, models.Run]:
    """Each case is a share of the live peak, and a policy of mmgp's or one of PyTorch's allocators."""
    runs = {"free": bench.run("default", models.run, name)}
    for share, who in cases:
        with bench.card.shrinkable():
            bench.card.shrink_to(int(share * runs["free"]["live"]))
            run = bench.run("mmgp", _run, name, who) if who in POLICIES else bench.run(who, models.run, name)
        runs[f"{who} at {share}"] = {**run, "shortfall": (1 - share) * runs["free"]["live"]}
        print(f"{name}, {who} at {share}: {cell(runs, f'{who} at {share}')}", flush=True)
    return runs


def cell(runs: dict[str, models.Run], case: str) -> str:
    run, free = runs[case], runs["free"]
    if "error" in run:
        return "fails"
    in_ram = f"{run.get('in_ram', 0) / GIB:.2f} of {(1.1 * run['shortfall'] + HEADROOM) / GIB:.2f} GiB"
    difference = abs(run["checksums"][0] / free["checksums"][0] - 1)
    return f"{run['seconds'][0] / free['seconds'][0]:.2f}, {in_ram}, {f'{difference:.0e}' if difference else 'same'}"


def after_a_peak() -> dict[str, float]:
    """A training step's seconds. Half of the blocks' weights are made anew during the peak, and so spill."""
    INSTALLATION.set_spill("in_place")
    model, batch = workloads.build(workloads.llama).train(), workloads.tokens(4, 1024)

    def seconds() -> float:
        times = []
        for _ in range(7):
            start = time.perf_counter()
            model(batch, labels=batch, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[2:])

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    result = {"before": seconds()}
    torch.cuda.empty_cache()
    peak = torch.empty(mmgp.allocator.room(), dtype=torch.uint8, device="cuda")
    remade = [parameter.data.clone() for parameter in model.model.layers[::2].parameters()]
    for parameter, data in zip(model.model.layers[::2].parameters(), remade, strict=True):
        parameter.data = data
    del peak
    result["spilled"] = mmgp.allocator.stats()["spilled"]
    result["moved"] = mmgp.unspill()
    result["after"] = seconds()
    INSTALLATION.set_spill(False)
    return result


def compare(bench: Bench) -> dict[str, Any]:
    models.warm_up(bench)
    rivals = [(COMPARED_AT, who) for who in (*POLICIES, *ALLOCATORS) if who != "mmgp"]
    cases = [*((share, "mmgp") for share in SHARES), *rivals]
    results: dict[str, Any] = {name: measure(bench, name, cases) for name in workloads.ALL}
    header = [f"{who} at {share}" for share, who in cases]
    print_table(
        "Time over the default's with room, RAM held of what is allowed, and the checksum's difference",
        ["workload", *header],
        [[name, *(cell(runs, case) for case in header)] for name, runs in results.items()],
    )
    step = results["after a peak"] = bench.run("mmgp", after_a_peak)
    bench.run("mmgp", give_all_back)
    print(
        f"After {step['moved'] / GIB:.2f} GiB is back, a step takes {step['after'] / step['before']:.3f} times as long"
    )
    return results
