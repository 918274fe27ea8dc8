"""Say whether a traced job would fit on a card, or how slow paging would make it, on a simulated GPU."""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

from mmgp.native.vmm_alloc import ShortageError
from mmgp.replay import Outcome, Slowdown, TraceError, answers, bundled_traces, estimate, limits, simulate
from mmgp.replay.paging import BUS_RATE
from mmgp.replay.trace import bundled_traces_with_uses
from mmgp.replay.trace_file import open_trace
from mmgp.sizes import MIB, parse_size

_SLOWEST_BUS, _FASTEST_BUS = 0.01, 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 if the job fits, 1 if it does not, 2 if there is no answer, as for a trace that "
        "stops before the job's end. "
        "With --spill, a job fits if it finishes under paging."
    )
    parser.add_argument(
        "trace", metavar="TRACE", help=f"a trace, a snapshot of PyTorch's, or one of: {', '.join(bundled_traces())}"
    )
    parser.add_argument("--vram", metavar="SIZE", help="what is free for tensors: 12GiB, or 102%% of the live peak")
    parser.add_argument(
        "--spill",
        action="store_true",
        help="estimate the slowdown under paging, in that VRAM. It needs a trace from `mmgp run --record`, or "
        + ", ".join(bundled_traces_with_uses()),
    )
    parser.add_argument(
        "--bus",
        type=_bus_rate,
        metavar="GB/s",
        help=f"the bus's rate each way: by default {BUS_RATE / 1e9:g}, for PCIe 5 x16. PCIe 4 x16 has 25",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _bus_rate(text: str) -> float:
    """Reads a rate in GB/s, with or without that unit, and returns it in bytes a second."""
    with contextlib.suppress(ValueError):
        if _SLOWEST_BUS <= (rate := float(text.lower().removesuffix("gb/s"))) <= _FASTEST_BUS:
            return rate * 1e9
    raise argparse.ArgumentTypeError(f"{text!r} is not a rate from {_SLOWEST_BUS:g} to {_FASTEST_BUS:g} GB/s")


def execute(arguments: argparse.Namespace) -> int:
    path = Path(arguments.trace)
    try:
        vram = None if arguments.vram is None else parse_size(arguments.vram)
    except ValueError as error:
        arguments.parser.error(str(error))
    if arguments.spill and vram is None:
        arguments.parser.error("--spill needs --vram")
    if arguments.spill and vram is not None and not vram.share and vram.nbytes < MIB:
        arguments.parser.error(f"--vram {arguments.vram} is less than 1 MiB: give a unit, as in 12GiB")
    if arguments.bus is not None and not arguments.spill:
        arguments.parser.error("--bus needs --spill")
    bundled = bundled_traces() | (bundled_traces_with_uses() if arguments.spill else {})
    most_lines = limits.LINES_UNDER_PAGING if arguments.spill else limits.LINES
    try:
        with open_trace(path if os.path.exists(path) else bundled.get(arguments.trace, path), most_lines) as trace:
            nbytes = None if vram is None else vram.of(trace.peak_live)
            outcome: Outcome | Slowdown
            if arguments.spill and nbytes is not None:
                outcome = estimate(trace, nbytes, arguments.bus or BUS_RATE)
            else:
                outcome = simulate(trace, nbytes)
    except ShortageError as error:
        print(f"mmgp replay: the job fails on the simulated GPU, even with paging. {error}", file=sys.stderr)
        return 1
    except (TraceError, OSError, RuntimeError) as error:
        print(f"mmgp replay: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print(f"mmgp replay: this machine has too little RAM to replay {path}", file=sys.stderr)
        return 2
    if not trace.has_events:
        print(f"mmgp replay: warning: {path} has no events", file=sys.stderr)
    if arguments.json:
        print(json.dumps(answers.as_json(outcome, trace.caveats)))
    else:
        print(answers.describe(outcome, trace.caveats))
    if isinstance(outcome, Outcome) and outcome.fits is False:
        return 1
    if not trace.caveats.is_complete:
        print(
            f"mmgp replay: there is no answer for the whole job, because {path} stops before its end", file=sys.stderr
        )
        return 2
    return 0
