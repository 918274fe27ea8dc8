"""Say whether a traced job would fit on a card, by running the allocator on a simulated GPU."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from mmgp.replay import Outcome, TraceError, bundled_traces, read_trace, simulate
from mmgp.sizes import in_words, parse_size

CONTEXT_NOTE = "These figures are for tensors alone. A CUDA context needs more on top, often 0.3 to 1 GiB."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 if the job fits, 1 if it does not, 2 if there is no answer."
    parser.add_argument(
        "trace", metavar="TRACE", help=f"a trace, a snapshot of PyTorch's, or one of: {', '.join(bundled_traces())}"
    )
    parser.add_argument("--vram", metavar="SIZE", help="what is free for tensors: 12GiB, or 102%% of the live peak")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(arguments: argparse.Namespace) -> int:
    path = Path(arguments.trace)
    try:
        vram = None if arguments.vram is None else parse_size(arguments.vram)
    except ValueError as error:
        arguments.parser.error(str(error))
    try:
        trace = read_trace(path if path.exists() else bundled_traces().get(arguments.trace, path))
        outcome = simulate(trace, None if vram is None else vram.of(trace.peak_live))
    except (TraceError, OSError, RuntimeError) as error:
        print(f"mmgp replay: {error}", file=sys.stderr)
        return 2
    if not trace.events:
        print(f"mmgp replay: warning: {path} has no events", file=sys.stderr)
    if arguments.json:
        print(json.dumps({**dataclasses.asdict(outcome), "simulated": True, "note": CONTEXT_NOTE}))
    else:
        print(describe(outcome))
    return 0 if outcome.fits else 1


def describe(outcome: Outcome) -> str:
    verdict = "The job fits" if outcome.fits else "The job does not fit"
    if outcome.vram is not None:
        verdict += f" in {in_words(outcome.vram)}"
    elif outcome.fits:
        verdict += ", with no --vram to limit it"
    if not outcome.fits:
        verdict += f": the trace's line {outcome.failed_line} asks for {in_words(outcome.failed_bytes or 0)}"
    held = in_words(outcome.peak_reserved)
    if not outcome.fits:
        held += " until then"
    elif outcome.peak_live:
        held += f" ({outcome.peak_reserved / outcome.peak_live:.3f} times as much)"
    return (
        f"{verdict}. On a simulated GPU:\n"
        f"  tensors at their peak  {in_words(outcome.peak_live)}\n"
        f"  mmgp holds             {held}\n"
        f"  driver calls           {outcome.driver_calls:,}, estimated at {outcome.driver_ms:,.0f} ms\n"
        f"{CONTEXT_NOTE}"
    )
