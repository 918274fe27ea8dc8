"""CPU tensors, beside PyTorch's allocator and three others that are preloaded. Each run has a fresh process."""

import ctypes.util
import json
import os
import statistics
import subprocess
import sys
from importlib.metadata import version
from typing import Any

from benchmarks.harness import in_turns, print_table

ROUNDS = 7
_PRELOADED = {"jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal", "mimalloc": "mimalloc"}

Runs = dict[str, list[dict[str, float]]]


def _contenders() -> dict[str, dict[str, str]]:
    """Each one's environment."""
    found = {"default": {}, "THP_MEM_ALLOC_ENABLE=1": {"THP_MEM_ALLOC_ENABLE": "1"}}
    for name, library in _PRELOADED.items():
        if path := ctypes.util.find_library(library):
            found[name] = {"LD_PRELOAD": path}
        else:
            print(f"{name} is left out: lib{library} is not installed.")
    return found | {"mmgp": {}}


def _measure(job: str, contenders: dict[str, dict[str, str]], rounds: int) -> Runs:
    clean = {key: value for key, value in os.environ.items() if key not in ("LD_PRELOAD", "THP_MEM_ALLOC_ENABLE")}
    runs: Runs = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in in_turns(list(contenders), turn):
            command = [sys.executable, "-m", "benchmarks.cpu_jobs", job, name]
            output = subprocess.run(command, env=clean | contenders[name], stdout=subprocess.PIPE, check=True).stdout
            runs[name].append(json.loads(output.splitlines()[-1]))
    return runs


def _print_job(title: str, runs: Runs) -> None:
    def median(name: str, figure: str) -> float:
        return statistics.median(run[figure] for run in runs[name])

    def seconds(name: str) -> str:
        all_seconds = [run["seconds"] for run in runs[name]]
        return f"{median(name, 'seconds'):.2f} ({min(all_seconds):.2f} to {max(all_seconds):.2f})"

    print_table(
        f"{title}: large tensors peak at {median('mmgp', 'live'):.0f} MiB, and the cap is {median('mmgp', 'cap'):.0f}",
        ["", "seconds", "peak MiB", "held afterwards", "after release()"],
        [[name, seconds(name), *(f"{median(name, key):.0f}" for key in ("peak", "idle", "held"))] for name in runs],
    )


def _print_loops(runs: Runs) -> None:
    columns = {"new": 1e3, "out": 1e3, "small": 1e6, "empty": 1e6}
    print_table(
        "One call, by minima",
        ["", "x + 1 on 256 MiB, ms", "with out=, ms", "x + x on 256 bytes, µs", "torch.empty(64), µs"],
        [
            [name, *(f"{min(run[key] for run in each) * scale:.3f}" for key, scale in columns.items())]
            for name, each in runs.items()
        ],
    )


def compare(rounds: int) -> dict[str, Any]:
    print(f"{len(os.sched_getaffinity(0))} cores, torch {version('torch')}", flush=True)
    contenders, results = _contenders(), {}
    for job, title in (("video", "Video post-processing"), ("inference", "ResNet-50 inference")):
        results[job] = _measure(job, contenders, rounds)
        _print_job(title, results[job])
    results["loops"] = _measure("loops", contenders, rounds)
    _print_loops(results["loops"])
    return results
