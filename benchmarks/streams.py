"""A server: eight threads, each with a stream of its own, serve requests of seven sizes."""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import mmgp
from benchmarks.harness import ALLOCATORS, Bench, give_all_back, gpu_seconds, in_turns, print_table
from mmgp.sizes import MIB

_THREADS = 8
_REQUESTS = 100  # Each thread serves this many in a round.
_ROWS = (600, 900, 1300, 1700, 2200, 2900, 3600)
_WARM_ROUNDS = 3
_TURNS_IN_A_ROUND = 3
_LIMITS_OVER_LIVE = (1.05, 1.1, 1.2, 1.5)

_state: dict[str, Any] = {}


def _start() -> None:
    _stop()
    shapes = [(1024, 8192), (8192, 1024), (4096, 1024)]
    _state["weights"] = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    _state["streams"] = [torch.cuda.Stream() for _ in range(_THREADS)]  # type: ignore[no-untyped-call]


def _stop() -> None:
    _state.clear()
    give_all_back()


def _serve(stream: torch.cuda.Stream, choices: random.Random) -> None:
    up, down, rows = _state["weights"]
    with torch.cuda.stream(stream):
        for _ in range(_REQUESTS):
            x = rows[: choices.choice(_ROWS)] * 2
            (torch.relu(x @ up) @ down + x).sum().item()


def _new_threads() -> list[ThreadPoolExecutor]:
    return [ThreadPoolExecutor(1) for _ in range(_THREADS)]


def _round(number: int, kept: list[ThreadPoolExecutor] | None = None) -> dict[str, float]:
    """cuBLAS takes a workspace for each pair of a thread's handle and a stream, so new threads go on adding those."""
    threads = kept or _new_threads()
    choices = [random.Random(number * _THREADS + thread) for thread in range(_THREADS)]

    def serve_all() -> None:
        jobs = zip(threads, _state["streams"], choices, strict=True)
        for future in [thread.submit(_serve, stream, sizes) for thread, stream, sizes in jobs]:
            future.result()

    calls = mmgp.allocator.stats()["driver_calls"]
    seconds = gpu_seconds(serve_all)
    for thread in [] if kept else threads:
        thread.shutdown()
    return {
        "microseconds": seconds / (_THREADS * _REQUESTS) * 1e6,
        "live": torch.cuda.max_memory_allocated(),
        "held": torch.cuda.max_memory_reserved(),
        "driver calls": mmgp.allocator.stats()["driver_calls"] - calls,
    }


def _rounds_in_kept_threads(count: int, limit: int) -> list[dict[str, float]] | str:
    """Returns the error's message if they do not fit."""
    _start()
    mmgp.allocator.set_vram_limit(limit)
    threads = _new_threads()
    try:
        return [_round(number, threads) for number in range(count)]
    except torch.OutOfMemoryError as error:
        return str(error)
    finally:
        for thread in threads:
            thread.shutdown()
        mmgp.allocator.set_vram_limit(0)


def _under_rising_limits(bench: Bench, count: int, live: float) -> dict[str, list[dict[str, float]] | str]:
    """Stops at the first limit that fits. The live peak depends on the threads' timing, which a limit changes."""
    runs = {}
    for ratio in _LIMITS_OVER_LIVE:
        limit = int(live * ratio)
        rounds = bench.run("mmgp", _rounds_in_kept_threads, count, limit)
        runs[f"mmgp, threads kept, limited to {limit / MIB:.0f} MiB"] = rounds
        if not isinstance(rounds, str):
            break
    return runs


def compare(bench: Bench) -> dict[str, Any]:
    bench.run_in_all(_start)
    runs: dict[str, Any] = {name: [] for name in ALLOCATORS}
    count = _WARM_ROUNDS + bench.rounds * _TURNS_IN_A_ROUND
    for turn in range(count):
        for name in in_turns(ALLOCATORS, turn):
            runs[name].append(bench.run(name, _round, turn))
    for name in ("default", "mmgp"):
        runs[f"{name}, threads kept"] = bench.run(name, _rounds_in_kept_threads, count, 0)
    runs |= _under_rising_limits(bench, count, runs["mmgp, threads kept"][-1]["live"])
    bench.run_in_all(_stop)

    def row(name: str, rounds: list[dict[str, float]] | str) -> list[str]:
        if isinstance(rounds, str):
            print(f"{name}: {rounds}")
            return [name, "out of memory", "", "", ""]
        rounds = rounds[_WARM_ROUNDS:]
        time, calls = (statistics.median(each[key] for each in rounds) for key in ("microseconds", "driver calls"))
        sizes = (f"{rounds[-1][key] / MIB:.0f}" for key in ("live", "held"))
        return [name, f"{time:.0f}", *sizes, f"{calls:.0f}" if name.startswith("mmgp") else ""]

    rows = [row(name, rounds) for name, rounds in runs.items()]
    header = ["allocator", "µs a request", "live MiB", "held MiB", "driver calls a round"]
    print_table("A server with eight streams", header, rows)
    return runs
