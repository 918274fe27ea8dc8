"""The cost of a cached allocate-and-free, with few and with ten times as many live allocations."""

import itertools
import os
import random
import statistics
import time
from typing import Any

import torch

from benchmarks.harness import ALLOCATORS, Bench, give_all_back, in_turns, print_table
from mmgp.sizes import MIB

_LIVE_COUNTS = (500, 5000)
_SIZES = {"up to 1 MiB": (1, MIB), "1 to 4 MiB": (MIB + 1, 4 * MIB)}
_PAIRS = 10_000
_IN_FLIGHT = 32
_TURNS_IN_A_ROUND = 5

_kept: list[torch.Tensor] = []


def _populate(count: int, sizes: tuple[int, int]) -> None:
    """Leaves `count` live blocks, with a hole after every second one."""
    _kept.clear()
    give_all_back()
    choices = random.Random(0)
    _kept.extend(torch.empty(choices.randint(*sizes), dtype=torch.uint8, device="cuda") for _ in range(count * 3 // 2))
    del _kept[::3]


def _microseconds_a_pair(sizes: tuple[int, int], seed: int) -> float:
    """Each request frees one of the last few blocks, through the thinnest call that Python has."""
    allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
    free = torch._C._cuda_cudaCachingAllocator_raw_delete
    choices = random.Random(seed)
    requests = [(choices.randrange(_IN_FLIGHT), choices.randint(*sizes)) for _ in range(_PAIRS)]
    blocks = [allocate(sizes[0], 0) for _ in range(_IN_FLIGHT)]
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # Every allocator gets the same core.
    start = time.perf_counter()
    for slot, size in requests:
        free(blocks[slot])
        blocks[slot] = allocate(size, 0)
    seconds = time.perf_counter() - start
    os.sched_setaffinity(0, cores)
    for block in blocks:
        free(block)
    return seconds / _PAIRS * 1e6


def compare(bench: Bench) -> dict[str, Any]:
    results: dict[str, dict[str, list[float]]] = {}
    for repeats, (label, sizes), count in itertools.product((True, False), _SIZES.items(), _LIVE_COUNTS):
        bench.run_in_all(_populate, count, sizes)
        case = f"{'repeated' if repeats else 'never repeated'}, {label}, {count} live"
        times = results[case] = {name: [] for name in ALLOCATORS}
        for turn in range(bench.rounds * _TURNS_IN_A_ROUND):
            for name in in_turns(ALLOCATORS, turn):
                times[name].append(bench.run(name, _microseconds_a_pair, sizes, 0 if repeats else turn))
    bench.run_in_all(_populate, 0, (1, 1))
    rows = [[case, *(f"{statistics.median(each):.2f}" for each in times.values())] for case, times in results.items()]
    print_table("A cached allocate-and-free, in microseconds", ["requests", *ALLOCATORS], rows)
    return results
