"""Loads on which an allocator can lose badly, and PyTorch's pinned tensors. Each run has a new process."""

import functools
import multiprocessing
import os
import random
import statistics
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import mmgp
from benchmarks.harness import ALLOCATORS, Bench, choose_settings, gpu_seconds, in_turns, print_table, resident_ram
from mmgp.sizes import GIB, MIB

Figures = dict[str, float]


def _empty(nbytes: float, **options: Any) -> Any:
    import torch

    return torch.empty(int(nbytes), dtype=torch.uint8, **options or {"device": "cuda"})


def _microseconds(work: Callable[[], object], count: int) -> float:
    return gpu_seconds(work) / count * 1e6


def _least_microseconds(work: Callable[[], object], count: int) -> float:
    def repeat() -> None:
        for _ in range(count):
            work()

    return min(_microseconds(repeat, count) for _ in range(9))


def uneven_growth() -> Figures:
    """64 caches gain one to eight tokens at a time, as in speculative decoding."""
    import torch

    caches, choices = [None] * 64, random.Random(0)

    def grow() -> None:
        tokens = 256
        for _ in range(200):
            tokens += choices.randint(1, 8)
            for layer in range(len(caches)):
                caches[layer] = _empty(tokens * 16384)

    step = _microseconds(grow, 200)
    return {"uneven growth, µs a step": step, "uneven growth, MiB held": torch.cuda.max_memory_reserved() / MIB}


def survivors() -> Figures:
    """409 tensors of 1 MiB outlive neighbours of 6 MiB, with 3 GiB in the cache."""
    import torch

    _empty(3 * GIB)
    small = [pair[1] for pair in [(_empty(6 * MIB), _empty(MIB)) for _ in range(409)]]
    torch.cuda.empty_cache()
    return {f"survivors of {len(small)} MiB, MiB held": torch.cuda.memory_reserved() / MIB}


def many_pools(count: int) -> Figures:
    import torch

    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":  # It has no such pools.
        return {}
    for _ in range(count):
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            _never_freed.append((_empty(4096), pool))
    with torch.cuda.use_mem_pool(pool):
        return {f"in the last of {count:,} pools, µs": _least_microseconds(lambda: _empty(4096), 500)}


def many_holes(count: int) -> Figures:
    blocks = [_empty(1.5 * MIB) for _ in range(2 * count)]
    del blocks[::2]
    _never_freed.append(blocks)
    return {f"larger than {count:,} holes, µs": _microseconds(lambda: [_empty(4 * MIB) for _ in range(200)], 200)}


def emptying() -> Figures:
    import torch

    def steps() -> None:
        for _ in range(10):
            [_empty(400 * MIB) for _ in range(10)]
            torch.cuda.empty_cache()

    return {"emptying 4 GB, ms a step": _microseconds(steps, 10) / 1000}


def single_calls() -> Figures:
    import torch

    allocate, free = torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete
    too_much = torch.cuda.mem_get_info()[0] + 256 * MIB

    depths = []

    def pairs() -> None:
        depths.append(len(list(traceback.walk_stack(sys._getframe()))))
        for _ in range(20_000):
            free(allocate(8 * MIB, 0))

    def fail() -> None:
        try:
            _empty(too_much)
        except torch.OutOfMemoryError:
            return
        raise RuntimeError("a request for more than the free VRAM has succeeded")

    figures = {"a caught out-of-memory error, ms": _least_microseconds(fail, 1) / 1000}
    # mmgp notes who allocates, which takes time for each frame of the stack. A new thread has few.
    with ThreadPoolExecutor(1) as thread:
        shallow = _least_microseconds(lambda: thread.submit(pairs).result(), 1)
    figures[f"a cached allocate-and-free of 8 MiB, {depths[-1]} frames deep, µs"] = shallow / 20_000
    deep = _least_microseconds(pairs, 1)
    return figures | {f"the same, {depths[-1]} frames deep, µs": deep / 20_000}


def pinning() -> Figures:
    import torch

    if os.environ["PYTORCH_CUDA_ALLOC_CONF"]:  # These peers pin as the default does.
        return {}
    source, before = torch.ones(129 * MIB + MIB // 2, dtype=torch.uint8), resident_ram()
    kept: list[torch.Tensor] = []
    seconds = gpu_seconds(lambda: kept.extend(source.pin_memory() for _ in range(8)))
    figures = {
        "pin_memory() of 1 GiB, s": seconds,
        "its RAM, over its size": (resident_ram() - before) / 8 / len(source),
    }
    figures["a cached pinned tensor, µs"] = _least_microseconds(lambda: _empty(MIB, pin_memory=True), 2000)
    images = torch.utils.data.TensorDataset(torch.ones(1, 3, 224, 224).expand(64 * 60, -1, -1, -1))
    batches = iter(torch.utils.data.DataLoader(images, 64, num_workers=4, pin_memory=True))

    def load(count: int) -> None:
        for _ in range(count):
            next(batches)[0].cuda(non_blocking=True)

    load(12)
    return figures | {"a DataLoader's batch, ms": _microseconds(lambda: load(48), 48) / 1000}


LOADS: tuple[Callable[[], Figures], ...] = (
    *(uneven_growth, survivors),
    *(functools.partial(many_pools, count) for count in (1000, 10_000)),
    *(functools.partial(many_holes, count) for count in (2000, 4000, 20_000)),
    *(emptying, single_calls, pinning),
)
_never_freed: list[object] = []  # The process ends without the time that freeing these would take.


def _start(allocator: str, load: Callable[[], Figures]) -> Figures:
    if allocator == "mmgp":
        mmgp.install()
    _empty(1)
    return load()


def _in_a_fork(allocator: str, load: Callable[[], Figures]) -> Figures:
    """The calling process has imported torch, which is slow, and has not started CUDA."""
    import torch  # noqa: F401

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        try:
            return child.submit(_start, allocator, load).result()
        except RuntimeError as error:
            print(f"{allocator} fails: {str(error)[:200]}", flush=True)
            return {}


def compare(bench: Bench) -> dict[str, Any]:
    spawn = multiprocessing.get_context("spawn")
    parents = {name: ProcessPoolExecutor(1, spawn, choose_settings, (name,)) for name in ALLOCATORS}
    results: dict[str, dict[str, list[float]]] = {}
    for load in LOADS:
        for turn in range(bench.rounds):
            for name in in_turns(ALLOCATORS, turn):
                for label, value in parents[name].submit(_in_a_fork, name, load).result().items():
                    results.setdefault(label, {each: [] for each in ALLOCATORS})[name].append(value)
    for parent in parents.values():
        parent.shutdown()
    rows = [
        [label, *(f"{statistics.median(values):.4g}" if values else "" for values in runs.values())]
        for label, runs in results.items()
    ]
    print_table("Loads, after mmgp.install()", ["", *ALLOCATORS], rows)
    return results
