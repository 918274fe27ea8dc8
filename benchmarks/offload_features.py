"""Offload with LoRAs, with compiled blocks and with a mixture of experts, and the time from a file to a first step."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import mmgp
from benchmarks import offload, workloads
from benchmarks.harness import Bench, gpu_seconds, print_table
from mmgp.sizes import GIB

TOKENS = 20280
LORAS, RANK = 3, 32
PROMPT, NEW_TOKENS, EXPERTS_VRAM = 512, 24, 4 * GIB

Figures = dict[str, float]


def _place(model: Any, is_streamed: bool, **options: Any) -> None:
    if is_streamed:
        mmgp.offload.profile(model.cpu(), 2, verboseLevel=0, **options)


def _step(model: Any, rounds: int) -> float:
    return float(statistics.median(offload.steps(model, TOKENS, 2, rounds)["seconds"]))


def with_loras(is_streamed: bool, rounds: int) -> Figures:
    model = offload.build()
    layers = {
        name: each for name, each in model.blocks.named_modules(prefix="blocks") if isinstance(each, torch.nn.Linear)
    }
    _place(model, is_streamed, autoPreload=False)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.safetensors") for number in range(LORAS)]
        for path in paths:
            downs = {f"{name}.lora_A.weight": torch.randn(RANK, each.in_features) / 99 for name, each in layers.items()}
            ups = {f"{name}.lora_B.weight": torch.randn(each.out_features, RANK) / 99 for name, each in layers.items()}
            save_file(downs | ups, path)
        mmgp.offload.load_loras_into_model(model, paths)
    return {"a step with three LoRAs": _step(model, rounds)}


def compiled(is_streamed: bool, rounds: int) -> Figures:
    torch.compiler.reset()
    model = offload.build()
    _place(model, is_streamed, autoPreload=False)
    model.compile_repeated_blocks(fullgraph=True)
    return {"a step of compiled blocks": _step(model, rounds)}


def _mixture() -> Any:
    """Six layers of Qwen3-30B-A3B, whose sizes are this config's defaults, but for the heads. It has 7.2 GiB."""
    config = Qwen3MoeConfig(num_hidden_layers=6, head_dim=128, vocab_size=32000)
    return workloads.build(lambda: Qwen3MoeForCausalLM(config)).eval()


_prepared: dict[str, Any] = {}


def prepare_experts() -> None:
    _prepared["model"] = _mixture().cpu()
    offload.clean_up()


def experts(is_streamed: bool, rounds: int) -> Figures:
    model = _prepared.pop("model")
    _place(model if is_streamed else model.cuda(), is_streamed)
    prompt = workloads.tokens(1, PROMPT)

    def seconds(count: int) -> float:
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return statistics.median(
            [gpu_seconds(lambda: model.generate(prompt, **options)) for _ in range(1 + rounds)][1:]
        )

    whole, first = seconds(1 + NEW_TOKENS), seconds(1)
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(_pick_evenly)
    return {
        "experts: a token": (whole - first) / NEW_TOKENS,
        f"experts: a prompt of {PROMPT}": first,
        "the same, if it picks every expert": seconds(1),
    }


def _pick_evenly(experts: Any, args: Any) -> Any:
    """Random weights favour a few experts more than trained ones do. This is the other extreme."""
    states, picks, weights = args
    return states, torch.rand(len(picks), experts.num_experts, device="cuda").topk(picks.shape[1]).indices, weights


def save(folder: str) -> None:
    offload.build().save_pretrained(folder, max_shard_size="20GB")


def _ours(folder: str) -> Any:
    model = mmgp.offload.fast_load_transformers_model(folder, pinToMemory=True, verboseLevel=0)
    mmgp.offload.profile(model, mmgp.profile_type.HighRAM_LowVRAM, verboseLevel=0)
    return model


def _theirs(folder: str) -> Any:
    model = WanTransformer3DModel.from_pretrained(folder, torch_dtype=torch.bfloat16)
    offload.METHODS["diffusers, leaf level"][1](model)
    return model


def first_step(load: Callable[[str], Any], folder: str) -> Figures:
    nbytes = sum(each.stat().st_size for each in Path(folder).glob("*.safetensors"))
    with offload.watching_ram() as samples:
        start = time.perf_counter()
        offload.steps(load(folder), min(offload.FRAMES), 0, 1)
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "ram": (max(samples) - samples[0]) / nbytes}


def compare(bench: Bench) -> dict[str, Any]:
    times: dict[bool, Figures] = {False: {}, True: {}}
    for job in (with_loras, compiled, experts):
        for is_streamed, figures in times.items():
            with bench.card.shrinkable():
                if job is experts:
                    bench.run("mmgp", prepare_experts)
                    if is_streamed:
                        bench.card.shrink_to(EXPERTS_VRAM)
                figures |= bench.run("mmgp", job, is_streamed, bench.rounds)
            bench.run("mmgp", offload.clean_up)
    print_table(
        "Milliseconds",
        ["", "resident", "streamed", "ratio"],
        [
            [name, f"{each * 1e3:.1f}", f"{times[True][name] * 1e3:.1f}", f"{times[True][name] / each:.2f}"]
            for name, each in times[False].items()
        ],
    )
    loads = {}
    with tempfile.TemporaryDirectory() as folder:
        bench.run("default", save, folder)
        for name, allocator, load in (
            ("from_pretrained, group offloading", "default", _theirs),
            ("mmgp", "mmgp", _ours),
        ):
            bench.run(allocator, offload.clean_up)
            loads[name] = bench.run(allocator, first_step, load, folder)
            bench.run(allocator, offload.clean_up)
    print_table(
        "From a file in the page cache to the first step's end",
        ["", "seconds", "peak resident RAM, over the file's size"],
        [[name, f"{each['seconds']:.1f}", f"{each['ram']:.2f}"] for name, each in loads.items()],
    )
    return {"resident": times[False], "streamed": times[True], "loads": loads}
