"""The real workloads: their results and their time, with room to spare and in a GPU that barely holds them."""

import statistics
import time
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.harness import ALLOCATORS, Bench, give_all_back, in_turns, print_table

TIGHT = 1.03

Run = dict[str, Any]


def _run(name: str) -> Run:
    """Every run starts with an empty cache, so it pays for all of its driver calls."""
    start = time.perf_counter()
    try:
        run: Run = {"checksum": workloads.ALL[name]()}
        torch.cuda.synchronize()
        run |= {"seconds": time.perf_counter() - start, "live": torch.cuda.memory_stats()["requested_bytes.all.peak"]}
    except RuntimeError as error:  # Libraries that run short of VRAM raise all kinds.
        run = {"error": str(error)[:200]}
    give_all_back()
    return run


def _warm_up(first: int) -> None:
    """Loads the kernels and makes cuDNN's plans. Workers start at different workloads, so that they fit together."""
    names = list(workloads.ALL)
    for name in names[first:] + names[:first]:
        if "error" in (run := _run(name)):
            raise RuntimeError(f"{name} failed: {run['error']}")


def _measure(bench: Bench, name: str) -> dict[str, list[Run]]:
    """The two figures that are compared with the default's get every round, and the others one."""
    runs: dict[str, list[Run]] = {f"{each}{place}": [] for place in ("", " tight") for each in ALLOCATORS}

    def take(allocator: str, tight: bool) -> None:
        with bench.card.shrinkable():
            if tight:
                bench.card.shrink_to(int(TIGHT * runs["default"][0]["live"]))
            runs[allocator + " tight" * tight].append(bench.run(allocator, _run, name))

    for turn in range(bench.rounds):
        for allocator, tight in in_turns([("default", False), ("mmgp", False), ("mmgp", True)], turn):
            take(allocator, tight)
    for case in [case for case, taken in runs.items() if not taken]:
        take(case.split()[0], case.endswith("tight"))
    return runs


def _seconds(runs: list[Run]) -> float | None:
    return None if any("error" in run for run in runs) else statistics.median(run["seconds"] for run in runs)


def _verdict(runs: dict[str, list[Run]]) -> str:
    theirs = {run["checksum"] for run in runs["default"]}
    ours = {run["checksum"] for run in runs["mmgp"] + runs["mmgp tight"] if "checksum" in run}
    if len(theirs | ours) == 1:
        return "same bits"
    middle = statistics.median(theirs)
    spread = [max((abs(value / middle - 1) for value in values), default=0) for values in (theirs, ours)]
    return "default varies by {:.1e}, mmgp by {:.1e}".format(*spread)


def compare(bench: Bench) -> dict[str, Any]:
    for future in [worker.submit(_warm_up, index) for index, worker in enumerate(bench.workers.values())]:
        future.result()
    results = {name: _measure(bench, name) for name in workloads.ALL}
    rows = []
    for name, runs in results.items():
        base = statistics.median(run["seconds"] for run in runs["default"])
        cells = {case: f"{seconds / base:.3f}" if (seconds := _seconds(runs[case])) else "fails" for case in runs}
        rows.append([name, f"{base:.2f}", *(f"{cells[a]}, {cells[a + ' tight']}" for a in ALLOCATORS), _verdict(runs)])
    title = f"Workloads: time over the default's, with room to spare and in {TIGHT} times the live peak"
    print_table(title, ["workload", "default, s", *ALLOCATORS, "results"], rows)
    return results
