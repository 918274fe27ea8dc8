"""Measures mmgp beside PyTorch's allocators, on an otherwise idle machine, and prints Markdown tables."""

import argparse
import contextlib
import importlib
import json
import os
from pathlib import Path

from benchmarks import cpu
from benchmarks.harness import Bench

PARTS = (
    "traces",
    "loads",
    "calls",
    "streams",
    "models",
    "loops",
    "graphs",
    "paging",
    "paging_peers",
    "spill",
    "ram",
    "offload",
    "offload_forms",
    "offload_features",
    "telemetry",
    "cpu",
    "page",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rounds", type=int, help="how often each timed run is repeated: by default 3, and 7 for cpu")
    parser.add_argument("--spill", action="store_true", help="let mmgp spill in every part")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every single measurement here")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    os.environ["MMGP_INSTALL"] = "0"  # Each worker chooses its own allocator.
    results = {}
    with contextlib.ExitStack() as stack:
        bench = None
        for part in arguments.parts or PARTS:
            if part == "cpu":  # This part and the next need no GPU.
                results[part] = cpu.compare(arguments.rounds or cpu.ROUNDS)
            elif part == "page":
                results[part] = importlib.import_module("benchmarks.page").measure()
            else:
                if bench is None:
                    bench = stack.enter_context(Bench(arguments.rounds or 3))
                    print(bench.describe(), flush=True)
                bench.set_spill(arguments.spill)
                results[part] = importlib.import_module(f"benchmarks.{part}").compare(bench)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
