"""Say whether a traced job would fit on a card, or how slow paging would make it, on a simulated GPU."""

import argparse
import contextlib
import dataclasses
import json
import sys
from pathlib import Path

from mmgp.native.vmm_alloc import ShortageError
from mmgp.replay import Outcome, Slowdown, TraceError, bundled_traces, estimate, read_trace, simulate
from mmgp.replay.paging import BUS_RATE
from mmgp.replay.trace import bundled_traces_with_uses
from mmgp.sizes import MIB, in_words, parse_size

CONTEXT_NOTE = "These figures are for tensors alone. A CUDA context needs more on top, often 0.3 to 1 GiB."
_SLOWEST_BUS, _FASTEST_BUS = 0.01, 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 if the job fits, 1 if it does not, 2 if there is no answer. "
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
    try:
        trace = read_trace(path if path.exists() else bundled.get(arguments.trace, path))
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
    if not trace.events:
        print(f"mmgp replay: warning: {path} has no events", file=sys.stderr)
    if arguments.json:
        print(json.dumps({**dataclasses.asdict(outcome), "simulated": True, "note": CONTEXT_NOTE}))
    else:
        print(describe_slowdown(outcome) if isinstance(outcome, Slowdown) else describe(outcome))
    return 0 if isinstance(outcome, Slowdown) or outcome.fits else 1


def describe_slowdown(it: Slowdown) -> str:
    return (
        f"With paging in {in_words(it.vram)}, the job takes {it.slowdown:.2f} times as long. "
        f"That is simulated, with a bus of {it.bus_rate / 1e9:g} GB/s and the recording GPU's speed:\n"
        f"  tensors at their peak  {in_words(it.peak_live)}\n"
        f"  time                   {it.seconds:.2f} s, against {it.seconds_with_room:.2f} s with room to spare\n"
        f"  waiting for copies     {it.seconds_waited:.2f} s\n"
        f"  moved                  {in_words(it.moved_out)} out and {in_words(it.moved_in)} in\n"
        f"  used in RAM, in place  {in_words(it.used_in_place)}\n"
        f"  pinned RAM             {in_words(it.ram)}\n"
        f"{CONTEXT_NOTE}"
    )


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
