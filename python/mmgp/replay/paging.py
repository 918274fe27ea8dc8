"""Estimates how much slower a recorded job would be under paging, by running the pager on a simulated GPU."""

from array import array
from dataclasses import dataclass

from mmgp.native.vmm_alloc import Library
from mmgp.replay.simulation import LARGEST_VRAM
from mmgp.replay.syntax import TraceError
from mmgp.replay.trace import Trace, lines_of
from mmgp.replay.trace_file import TraceFile

BUS_RATE = 50e9
_RUNS = 2  # The second finds its pages and its pinned RAM in place, as all but a job's first moments do.
_NANOSECONDS_TO_LAUNCH = 8000
# Being recorded costs each operator this much: the pager's own work on the CPU, and two events on the GPU.
_NANOSECONDS_OF_THE_PAGER, _NANOSECONDS_OF_THE_EVENTS = 5000, 4000
_NUMBERS_IN_A_RECORD, _NUMBERS_IN_A_TIME = 6, 4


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


def estimate(trace: Trace | TraceFile, vram: int, bus_rate: float = BUS_RATE) -> Slowdown:
    """Plays each of the trace's GPUs alone, and describes the one that slows down most.

    It raises TraceError if the trace has no uses or times, and ShortageError if the job cannot run even with paging.
    """
    if isinstance(trace, TraceFile):
        devices, has_times = sorted(trace.operator_devices), trace.has_times
    else:
        devices = sorted({use.numbers[1] for use in trace.uses if use.kind == "o"})
        has_times = any(use.kind == "t" for use in trace.uses)
    if not devices:
        raise TraceError("this trace does not say when tensors are used. Record one with `mmgp run --record`")
    if not has_times:
        raise TraceError("this trace does not say how long its operators take. Record more of the job")
    return max((_estimate(trace, each, vram, bus_rate) for each in devices), key=lambda each: each.slowdown)


def _estimate(trace: Trace | TraceFile, device: int, vram: int, bus_rate: float) -> Slowdown:
    found = Library().estimate_paging(_records_of(trace, device), min(vram, LARGEST_VRAM), bus_rate, _RUNS)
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


def _records_of(trace: Trace | TraceFile, device: int) -> "array[int]":
    """Returns one GPU's lines in the form of mmgp_record, in components/vmm_alloc/api/paging.h.

    The pager's replay takes a whole job at once, so this array is the one thing here that grows with the trace.
    """
    records, starts = array("Q"), array("Q")
    times = _Times()
    names: dict[int, int] = {}  # IDs can be of any size, and so are numbered anew.
    operator = None

    def add(kind: str, *numbers: int) -> None:
        records.extend((ord(kind), *numbers, *[0] * (_NUMBERS_IN_A_RECORD - len(numbers))))

    for line, kind, numbers in lines_of(trace):
        if kind == "a" and trace.devices.get(numbers[2], 0) == device:
            names[numbers[0]] = line
            add(kind, line, numbers[1])
        elif kind == "f" and numbers[0] in names:
            add(kind, names.pop(numbers[0]))
        elif kind in ("u", "x") and numbers[0] in names:
            add(kind, names[numbers[0]], *numbers[1:])
        elif kind == "o" and numbers[1] == device:
            operator = numbers[0]
            starts.append(len(records))
            add(kind, *numbers[2:], times.place_of(operator))
        elif kind == "e" and numbers[0] == operator:
            add(kind)
        elif kind == "t":
            times.set(*numbers)
    # An operator's time comes later in a trace than the operator, so until here its record holds the time's place.
    clock = _Clock()
    for start in starts:
        skipped, place = records[start + 3 : start + 5]
        records[start + 4 : start + 7] = array("Q", clock.split(skipped, *times.at(place)))
    return records


class _Times:
    """The four numbers of each operator's `t` line. They are zeros for an operator that has none."""

    def __init__(self) -> None:
        self._places: dict[int, int] = {}
        self._numbers = array("Q")

    def place_of(self, operator: int) -> int:
        if operator not in self._places:
            self._places[operator] = len(self._numbers)
            self._numbers.extend([0] * _NUMBERS_IN_A_TIME)
        return self._places[operator]

    def set(self, operator: int, *numbers: int) -> None:
        place = self.place_of(operator)
        self._numbers[place : place + _NUMBERS_IN_A_TIME] = array("Q", numbers)

    def at(self, place: int) -> "array[int]":
        return self._numbers[place : place + _NUMBERS_IN_A_TIME]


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
