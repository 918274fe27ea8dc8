"""The real workloads: their results and their time, with room to spare and in a GPU that barely holds them."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.harness import ALLOCATORS, Bench, give_all_back, in_turns, print_table

TIGHT = 1.03
_IN_EVERY_ROUND = ("default", "mmgp", "mmgp tight", "mmgp in place")

Run = dict[str, Any]


def run(name: str, passes: int = 1, after: Callable[[], object] = lambda: None) -> Run:
    """The first pass starts with an empty cache, and so pays for all of its driver calls. A second finds it full."""
    result: Run = {"checksums": [], "seconds": []}
    try:
        for _ in range(passes):
            gc.collect()
            start = time.perf_counter()
            result["checksums"].append(workloads.ALL[name]())
            torch.cuda.synchronize()
            result["seconds"].append(time.perf_counter() - start)
            result.setdefault("live", torch.cuda.memory_stats()["requested_bytes.all.peak"])
    except RuntimeError as error:  # Libraries raise many kinds of error when VRAM is short.
        result["error"] = str(error)[:200]
    after()
    give_all_back()
    return result


def _warm_up(first: int) -> None:
    """Loads the kernels and makes cuDNN's plans. Workers start at different workloads, so that they fit together."""
    names = list(workloads.ALL)
    for name in names[first:] + names[:first]:
        if "error" in (result := run(name)):
            raise RuntimeError(f"{name} failed: {result['error']}")


def _measure(bench: Bench, name: str) -> dict[str, list[Run]]:
    """The default and mmgp get every round, with two passes. The other cases get one pass."""
    runs: dict[str, list[Run]] = {f"{each}{place}": [] for each in ALLOCATORS for place in ("", " tight")}
    runs["mmgp in place"] = []
    always_spills = bench.spills

    def take(case: str, passes: int) -> None:
        bench.set_spill("in_place" if case.endswith("in place") else always_spills)
        with bench.card.shrinkable():
            if case.endswith("tight"):
                bench.card.shrink_to(int(TIGHT * runs["default"][0]["live"]))
            runs[case].append(bench.run(case.split()[0], run, name, passes))

    for turn in range(bench.rounds):
        for case in in_turns(_IN_EVERY_ROUND, turn):
            take(case, 2)
    for case in runs:
        if case not in _IN_EVERY_ROUND:
            take(case, 1)
    bench.set_spill(always_spills)
    return runs


def _time(runs: dict[str, list[Run]], case: str, which_pass: int) -> str:
    if any("error" in run for run in runs[case]):
        return "fails"
    seconds, base = (statistics.median(run["seconds"][which_pass] for run in runs[key]) for key in (case, "default"))
    return f"{seconds:.2f} s" if case == "default" else f"{seconds / base:.3f}"


def _verdict(runs: dict[str, list[Run]]) -> str:
    theirs = [value for run in runs["default"] for value in run["checksums"]]
    ours = [value for case in runs if case.startswith("mmgp") for run in runs[case] for value in run["checksums"]]
    if not ours:
        return "mmgp has none"
    if len({*theirs, *ours}) == 1:
        return "identical"
    middle = statistics.median(theirs)
    spreads = (max(abs(value / middle - 1) for value in values) for values in (theirs, ours))
    return "the default's vary by {:.0e}, mmgp's by {:.0e}".format(*spreads)


def warm_up(bench: Bench) -> None:
    if bench.warm.issuperset(ALLOCATORS):
        return
    for future in [worker.submit(_warm_up, index) for index, worker in enumerate(bench.workers.values())]:
        future.result()
    bench.warm.update(ALLOCATORS)


def compare(bench: Bench) -> dict[str, Any]:
    warm_up(bench)
    results = {name: _measure(bench, name) for name in workloads.ALL}
    print_table(
        f"Workloads from an empty cache, over the default's time: with room to spare, in {TIGHT} times the live peak",
        ["workload", *ALLOCATORS, "mmgp in place"],
        [
            [
                name,
                *(f"{_time(runs, each, 0)}, {_time(runs, each + ' tight', 0)}" for each in ALLOCATORS),
                _time(runs, "mmgp in place", 0),
            ]
            for name, runs in results.items()
        ],
    )
    print_table(
        "The same workloads again, with the cache kept",
        ["workload", *_IN_EVERY_ROUND, "checksums, of both passes"],
        [[name, *(_time(runs, case, 1) for case in _IN_EVERY_ROUND), _verdict(runs)] for name, runs in results.items()],
    )
    return results
