"""Estimates how much slower a recorded job would be under paging, by running the pager on a simulated GPU."""

import heapq
import itertools
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

from mmgp.native.vmm_alloc import Library
from mmgp.replay.simulation import LARGEST_VRAM
from mmgp.replay.trace import Event, Trace, TraceError, Use

BUS_RATE = 50e9
_RUNS = 2  # The second finds its pages and its pinned RAM in place, as all but a job's first moments do.
_NANOSECONDS_TO_LAUNCH = 8000
# Being recorded costs each operator this much: the pager's own work on the CPU, and two events on the GPU.
_NANOSECONDS_OF_THE_PAGER, _NANOSECONDS_OF_THE_EVENTS = 5000, 4000
_NUMBERS_IN_A_RECORD = 6


@dataclass(frozen=True)
class Slowdown:
    """All of these figures are simulated. `bus_rate` is in bytes a second, each way."""

    vram: int
    bus_rate: float
    peak_live: int
    slowdown: float
    seconds: float
    seconds_with_room: float
    seconds_waited: float
    moved_out: int
    moved_in: int
    used_in_place: int
    ram: int


def estimate(trace: Trace, vram: int, bus_rate: float = BUS_RATE) -> Slowdown:
    """Plays each of the trace's GPUs alone, and describes the one that slows down most.

    It raises TraceError if the trace has no uses or times, and ShortageError if the job cannot run even with paging.
    """
    devices = sorted({use.numbers[1] for use in trace.uses if use.kind == "o"})
    if not devices:
        raise TraceError("this trace does not say when tensors are used. Record one with `mmgp run --record`")
    if not any(use.kind == "t" for use in trace.uses):
        raise TraceError("this trace does not say how long its operators take. Record more of the job")
    return max((_estimate(trace, each, vram, bus_rate) for each in devices), key=lambda each: each.slowdown)


def _estimate(trace: Trace, device: int, vram: int, bus_rate: float) -> Slowdown:
    found = Library().estimate_paging(records_of(trace, device), min(vram, LARGEST_VRAM), bus_rate, _RUNS)
    return Slowdown(
        vram=vram,
        bus_rate=bus_rate,
        peak_live=trace.peak_live,
        slowdown=round(found.seconds / found.seconds_with_room, 3) if found.seconds_with_room else 1.0,
        seconds=round(found.seconds, 6),
        seconds_with_room=round(found.seconds_with_room, 6),
        seconds_waited=round(found.seconds_waited, 6),
        moved_out=found.moved_out,
        moved_in=found.moved_in,
        used_in_place=found.used_in_place,
        ram=found.ram,
    )


def records_of(trace: Trace, device: int) -> "array[int]":
    """Returns one GPU's lines in the form of mmgp_record, in components/vmm_alloc/api/paging.h."""
    records = array("Q")
    for kind, *numbers in _lines_of(trace, device):
        records.extend(
            itertools.chain([ord(str(kind))], map(int, numbers), [0] * (_NUMBERS_IN_A_RECORD - len(numbers)))
        )
    return records


def _lines_of(trace: Trace, device: int) -> Iterator[tuple[str | int, ...]]:
    times = {use.numbers[0]: use.numbers[1:] for use in trace.uses if use.kind == "t"}
    numbers: dict[int, int] = {}  # IDs can be of any size, and so are numbered anew.
    operator, clock = None, _Clock()
    steps: Iterator[Event | Use] = heapq.merge(trace.events, trace.uses, key=lambda step: step.line)
    for step in steps:
        if isinstance(step, Event):
            if step.size is None:
                yield from [("f", numbers.pop(step.id))] if step.id in numbers else []
            elif trace.devices.get(step.stream, 0) == device:
                numbers[step.id] = step.line
                yield "a", step.line, step.size
        elif step.kind == "o" and step.numbers[1] == device:
            operator, _, key, kind, skipped = step.numbers
            yield "o", key, kind, skipped, *clock.split(skipped, *times.get(operator, (0, 0, 0, 0)))
        elif step.kind == "e" and step.numbers[0] == operator:
            yield ("e",)
        elif step.kind in "ux" and step.numbers[0] in numbers:
            yield step.kind, numbers[step.numbers[0]], *step.numbers[1:]


class _Clock:
    """Splits what was measured for an operator into the CPU's own time and the GPU's.

    The CPU's measured time includes its waits for the GPU. The time between two operators on the GPU is either small
    kernels, or idleness.
    """

    def __init__(self) -> None:
        self._was_idle = True
        self._last_busy = 0

    def split(self, skipped: int, on_cpu: int, gap: int, busy: int, is_idle: int) -> tuple[int, int, bool]:
        """Returns the nanoseconds of the CPU and of the GPU, and whether the CPU first waited for the GPU."""
        on_cpu = max(on_cpu - _NANOSECONDS_OF_THE_PAGER, 0)
        has_waited = bool(is_idle) and not self._was_idle
        if is_idle:
            own, on_gpu = min(on_cpu, gap + (0 if has_waited else self._last_busy)), busy
        else:
            own, on_gpu = min(on_cpu, 2 * _NANOSECONDS_TO_LAUNCH * (skipped + 1)), gap + busy
        self._was_idle, self._last_busy = bool(is_idle), busy
        return own, max(on_gpu - _NANOSECONDS_OF_THE_EVENTS, 0), has_waited
