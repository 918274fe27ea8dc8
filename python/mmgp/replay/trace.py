"""A whole trace in memory, and the traces that come with mmgp."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mmgp.replay.history import Caveats
from mmgp.replay.syntax import Line
from mmgp.replay.trace_file import TraceFile, open_trace

_BUNDLED = Path(__file__).with_name("traces")


class Event(NamedTuple):
    line: int
    id: int
    size: int | None = None  # The size is None for a free.
    stream: int = 0


class StreamUse(NamedTuple):
    """A call of `record_stream`."""

    line: int
    id: int
    stream: int


class PoolRelease(NamedTuple):
    line: int
    pool: int


class Use(NamedTuple):
    """One of the lines that tell of operators: its letter, and its numbers."""

    line: int
    kind: str
    numbers: tuple[int, ...]


Step = Event | StreamUse | PoolRelease


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    peak_live: int = 0  # This counts requested bytes, on the GPU that has the most.
    other_steps: list[StreamUse | PoolRelease] = field(default_factory=list)
    # This maps an allocation's line to its pool. The main pool is 0.
    pools: dict[int, int] = field(default_factory=dict)
    devices: dict[int, int] = field(default_factory=dict)  # This maps a stream to its device, which is 0 by default.
    uses: list[Use] = field(default_factory=list)
    caveats: Caveats = field(default_factory=Caveats)

    def steps(self) -> Iterable[Step]:
        return heapq.merge(self.events, self.other_steps, key=lambda step: step.line)


def bundled_traces() -> dict[str, Path]:
    return _traces_in(_BUNDLED)


def bundled_traces_with_uses() -> dict[str, Path]:
    """Returns second recordings of some of the bundled jobs, which also tell when tensors are used."""
    return _traces_in(_BUNDLED / "with_uses")


def _traces_in(folder: Path) -> dict[str, Path]:
    return {path.name.split(".")[0]: path for path in sorted(folder.glob("*.trace.gz"))}


def read_trace(path: Path) -> Trace:
    """Reads a trace. Raises TraceError, with the line, for an impossible history, and OSError if there is no file.

    A request that the job died of is among the events, with a negative ID.
    """
    with open_trace(path) as file:
        trace = Trace(peak_live=file.peak_live, devices=file.devices, caveats=file.caveats)
        for line, kind, numbers in file.lines():
            if kind in ("a", "f"):
                trace.events.append(Event(line, *numbers[:3]))
                if any(numbers[3:]):
                    trace.pools[line] = numbers[3]
            elif kind == "r":
                trace.other_steps.append(StreamUse(line, *numbers))
            elif kind == "p":
                trace.other_steps.append(PoolRelease(line, *numbers))
            else:
                trace.uses.append(Use(line, kind, numbers))
    return trace


def lines_of(trace: Trace | TraceFile) -> Iterable[Line]:
    """Returns what a replay carries out, in order."""
    if isinstance(trace, TraceFile):
        return trace.lines()
    return heapq.merge(_step_lines(trace), trace.uses, key=lambda line: line[0])


def _step_lines(trace: Trace) -> Iterator[Line]:
    for step in trace.steps():
        if isinstance(step, PoolRelease):
            yield step.line, "p", (step.pool,)
        elif isinstance(step, StreamUse):
            yield step.line, "r", (step.id, step.stream)
        elif step.size is None:
            yield step.line, "f", (step.id,)
        else:
            yield step.line, "a", (step.id, step.size, step.stream, trace.pools.get(step.line, 0))
