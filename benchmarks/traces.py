"""The bundled traces: how much VRAM each allocator holds, the smallest GPU that it fits in, and its driver time."""

import functools
import statistics
import time
from typing import Any

import torch

from benchmarks.card import Card
from benchmarks.harness import ALLOCATORS, Bench, give_all_back, print_table
from mmgp.replay import Trace, bundled_traces, read_trace
from mmgp.sizes import GIB

GRID = (1.005, 1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2, 1.3, 1.5)
_EVENTS_BETWEEN_SAMPLES = 500


@functools.cache
def _trace(name: str) -> Trace:
    return read_trace(bundled_traces()[name])


def _play(name: str, card: Card | None = None) -> tuple[float, int]:
    """Returns the seconds and, given a card, the most VRAM that was taken."""
    events = _trace(name).events
    live: dict[int, torch.Tensor] = {}
    before = least = card.free() if card else 0
    start = time.perf_counter()
    for first in range(0, len(events), _EVENTS_BETWEEN_SAMPLES):
        for _, number, size, _ in events[first : first + _EVENTS_BETWEEN_SAMPLES]:
            if size is None:
                del live[number]
            else:
                live[number] = torch.empty(size, dtype=torch.uint8, device="cuda")
        least = min(least, card.free()) if card else 0
    return time.perf_counter() - start, before - least


def _with_room(name: str, rounds: int) -> dict[str, Any]:
    """The driver's time is that of a first pass, less that of a pass that finds everything cached."""
    held = _play(name, Card())[1]
    cached = min(_play(name)[0] for _ in range(3))
    first_passes = []
    for _ in range(rounds):
        give_all_back()
        first_passes.append(_play(name)[0])
    give_all_back()
    return {"held": held, "cached_pass": cached, "first_passes": first_passes}


def _completes(name: str) -> bool:
    try:
        _play(name)
        completed = True
    except torch.OutOfMemoryError:
        completed = False
    give_all_back()
    return completed


def _smallest_fit(bench: Bench, allocator: str, name: str) -> float | None:
    for ratio in GRID:
        bench.card.shrink_to(int(ratio * _trace(name).peak_live))
        if bench.run(allocator, _completes, name):
            return ratio
    return None


def compare(bench: Bench) -> dict[str, Any]:
    names = list(bundled_traces())
    results = {name: {each: bench.run(each, _with_room, name, bench.rounds) for each in ALLOCATORS} for name in names}
    with bench.card.shrinkable():
        for name in names:
            for allocator, result in results[name].items():
                result["holds"] = result["held"] / _trace(name).peak_live
                result["driver_ms"] = 1000 * (statistics.median(result["first_passes"]) - result["cached_pass"])
                result["fits"] = _smallest_fit(bench, allocator, name)

    def column(allocator: str, key: str) -> list[float]:
        return [results[name][allocator][key] for name in names]

    rows = [
        [name, f"{_trace(name).peak_live / GIB:.2f}"]
        + [f"{each['holds']:.3f}, {each['fits'] or f'over {GRID[-1]}'}" for each in results[name].values()]
        for name in names
    ]
    rows.append(["mean holds", "", *(f"{statistics.mean(column(each, 'holds')):.3f}" for each in ALLOCATORS)])
    rows.append(["driver ms, all five", "", *(f"{sum(column(each, 'driver_ms')):.0f}" for each in ALLOCATORS)])
    print_table("Traces: holds, fits", ["trace", "live GiB", *ALLOCATORS], rows)
    return results
