"""The cost of a cached allocate-and-free, with few and with ten times as many live allocations."""

import random
import time
from typing import Any

import torch

from benchmarks.harness import ALLOCATORS, Bench, give_all_back, in_turns, print_table
from mmgp.sizes import MIB

_LIVE_COUNTS = (500, 5000)
_SIZES = {"up to 1 MiB": (1, MIB), "1 to 4 MiB": (MIB + 1, 4 * MIB)}
_PAIRS = 10_000
_TURNS_IN_A_ROUND = 5

_kept: list[torch.Tensor] = []


def _populate(count: int, sizes: tuple[int, int]) -> None:
    """Leaves `count` live blocks, with a hole after every second one."""
    _kept.clear()
    give_all_back()
    choices = random.Random(0)
    _kept.extend(torch.empty(choices.randint(*sizes), dtype=torch.uint8, device="cuda") for _ in range(count * 3 // 2))
    del _kept[::3]


def _microseconds_a_pair(sizes: tuple[int, int]) -> float:
    """Through the thinnest call that Python has, so that the allocator is most of the time."""
    allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
    free = torch._C._cuda_cudaCachingAllocator_raw_delete
    choices = random.Random(1)
    requests = [choices.randint(*sizes) for _ in range(100)] * (_PAIRS // 100)
    start = time.perf_counter()
    for size in requests:
        free(allocate(size, 0))
    return (time.perf_counter() - start) / _PAIRS * 1e6


def compare(bench: Bench) -> dict[str, Any]:
    results: dict[str, dict[str, list[float]]] = {}
    for label, sizes in _SIZES.items():
        for count in _LIVE_COUNTS:
            bench.run_in_all(_populate, count, sizes)
            times = results[f"{label}, {count} live"] = {name: [] for name in ALLOCATORS}
            for turn in range(bench.rounds * _TURNS_IN_A_ROUND):
                for name in in_turns(ALLOCATORS, turn):
                    times[name].append(bench.run(name, _microseconds_a_pair, sizes))
    bench.run_in_all(_populate, 0, (1, 1))
    rows = [[case, *(f"{min(each):.3f}" for each in times.values())] for case, times in results.items()]
    print_table("A cached allocate-and-free, in microseconds", ["blocks", *ALLOCATORS], rows)
    return results
