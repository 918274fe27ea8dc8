"""The peak of VRAM for a transformer block: run eagerly, and warmed up and captured in a CUDA graph."""

from typing import Any

import torch

from benchmarks.harness import ALLOCATORS, Bench, give_all_back, print_table
from examples.capture_block import Block, capture
from mmgp.sizes import MIB

_WIDTH, _HEADS, _HIDDEN = 5120, 40, 13824
_TOKENS = (7800, 20280)
_WAYS = ("eager", "captured", "captured, input lent")


@torch.no_grad()
def _peak(tokens: int, way: str) -> int:
    """Reserved bytes for the input and all that the block makes: not for its weights, nor for cuBLAS's workspace."""
    give_all_back()
    with torch.cuda.stream(torch.cuda.Stream()), torch.device("cuda"):  # type: ignore[no-untyped-call]
        block = Block(_WIDTH, _HEADS, _HIDDEN).bfloat16()
        sample = torch.randn(1, tokens, _WIDTH, dtype=torch.bfloat16)
        expected = block([sample])
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        x = sample.clone()
        if way == "eager":
            output = block([x])
        else:
            graph, output = capture(block, x, lend=way != "captured")
            x.copy_(sample)
            graph.replay()
        peak = torch.cuda.max_memory_reserved() - before
        if not torch.equal(output, expected):
            raise RuntimeError(f"the block gave another result when {way}")
        return peak


def compare(bench: Bench) -> dict[str, Any]:
    """Under PyTorch's allocators the helpers do nothing, so the same code is an ordinary warm-up and capture."""
    results = {
        f"{tokens} tokens, {way}": dict(zip(ALLOCATORS, bench.run_in_all(_peak, tokens, way), strict=True))
        for tokens in _TOKENS
        for way in _WAYS
    }
    bench.run_in_all(give_all_back)
    rows = [[case, *(f"{peak / MIB:.0f}" for peak in peaks.values())] for case, peaks in results.items()]
    print_table("A transformer block's peak, in MiB", ["run", *ALLOCATORS], rows)
    for tokens in _TOKENS:
        eager, captured, lent = (results[f"{tokens} tokens, {way}"]["mmgp"] for way in _WAYS)
        saved = (captured - lent) / (tokens * _WIDTH * 2)
        print(f"{tokens} tokens: captured, {captured / eager:.3f} times eager; lending saves {saved:.0%} of the input")
    return results
