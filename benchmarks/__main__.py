"""Measures mmgp beside PyTorch's three allocators, on an otherwise idle GPU, and prints Markdown tables."""

import argparse
import importlib
import json
from pathlib import Path

from benchmarks.harness import Bench

PARTS = ("traces", "calls", "models", "loops", "graphs", "spill", "ram")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="how often each timed run is repeated")
    parser.add_argument("--spill", action="store_true", help="let mmgp spill in every part")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every single measurement here")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    results = {}
    with Bench(arguments.rounds) as bench:
        print(bench.describe(), flush=True)
        for part in arguments.parts or PARTS:
            bench.set_spill(arguments.spill)
            results[part] = importlib.import_module(f"benchmarks.{part}").compare(bench)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
