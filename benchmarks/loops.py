"""Loops: one that repeats its shapes, and one whose key-value cache grows with every token."""

import time
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import mmgp
from benchmarks import workloads
from benchmarks.harness import ALLOCATORS, Bench, give_all_back, in_turns, print_table
from mmgp.sizes import GIB

_PASSES = 6
_BATCH, _PROMPT, _TOKENS, _TOKENS_IN_A_TURN = 16, 128, 2000, 20


class _Generation:
    def __init__(self) -> None:
        self.model = workloads.build(workloads.llama).eval()
        self.next_tokens = workloads.tokens(_BATCH, _PROMPT)
        self.cache = None

    @torch.inference_mode()
    def advance(self, count: int) -> None:
        # cuDNN's attention would make a plan for each new length, and that would drown the allocator's time.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            for _ in range(count):
                output = self.model(self.next_tokens, past_key_values=self.cache, use_cache=True, logits_to_keep=1)
                self.cache, self.next_tokens = output.past_key_values, output.logits.argmax(-1)
        torch.cuda.synchronize()


_generations: list[_Generation] = []


def _start() -> None:
    _Generation().advance(_TOKENS_IN_A_TURN)
    give_all_back()
    _generations.append(_Generation())


def _take_turn() -> float:
    start = time.perf_counter()
    _generations[0].advance(_TOKENS_IN_A_TURN)
    return time.perf_counter() - start


def _finish() -> dict[str, Any]:
    last = _generations.pop().next_tokens.flatten().tolist()
    result = {"live": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved(), "last": last}
    give_all_back()
    return result


def _grow(bench: Bench) -> dict[str, Any]:
    bench.run_in_all(_start)
    turns: dict[str, list[float]] = {name: [] for name in ALLOCATORS}
    for turn in range(_TOKENS // _TOKENS_IN_A_TURN):
        for name in in_turns(ALLOCATORS, turn):
            turns[name].append(bench.run(name, _take_turn))
    return {name: {"turns": turns[name], **bench.run(name, _finish)} for name in ALLOCATORS}


def _calls_in_each_pass() -> list[int]:
    """A pass is three training steps of different lengths."""
    model = workloads.build(workloads.llama).train()
    counts = []
    for _ in range(_PASSES):
        before = mmgp.allocator.stats()["driver_calls"]
        for length in (700, 333, 1024):
            batch = workloads.tokens(2, length)
            model(batch, labels=batch, use_cache=False).loss.backward()
            model.zero_grad()
            del batch
        counts.append(mmgp.allocator.stats()["driver_calls"] - before)
    return counts


def compare(bench: Bench) -> dict[str, Any]:
    bench.run("mmgp", give_all_back)
    calls = bench.run("mmgp", _calls_in_each_pass)
    bench.run("mmgp", give_all_back)
    print_table("A repeating loop", ["pass", *map(str, range(1, _PASSES + 1))], [["driver calls", *map(str, calls)]])

    growth = _grow(bench)
    seconds = {name: sum(result["turns"]) for name, result in growth.items()}
    rows = [
        ["seconds", *(f"{each:.2f}" for each in seconds.values())],
        ["over expandable", *(f"{each / seconds['expandable']:.3f}" for each in seconds.values())],
        ["reserved GiB", *(f"{each['reserved'] / GIB:.2f}" for each in growth.values())],
        ["same tokens", *("yes" if each["last"] == growth["default"]["last"] else "no" for each in growth.values())],
    ]
    title = f"Generating {_TOKENS} tokens, with a live peak of {growth['mmgp']['live'] / GIB:.2f} GiB"
    print_table(title, ["", *ALLOCATORS], rows)
    return {"calls": calls, "growth": growth}
