"""Moves parcels from RAM to the GPU, on the side stream, in as few copies as their places in RAM allow."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from mmgp.offload.gpu import Event, Gpu, Stream
from mmgp.offload.transfer.staging import Staging
from mmgp.offload.weights.groups import Home, Parcel, aligned
from mmgp.sizes import MIB

LARGEST_BATCH = 64 * MIB  # Beyond this, a longer copy is no faster.
_SMALLEST_PIECE = 8 * MIB


class Gate(NamedTuple):
    """The target's bytes from the previous gate up to `end` are free once these events have passed."""

    end: int
    events: Sequence[Event]


class _Run(NamedTuple):
    offset: int
    nbytes: int
    home: Home


class Arrival:
    def __init__(self, events: Sequence[Event] = (), staged: Sequence[Future[Event]] = ()) -> None:
        self._events = events
        self._staged = staged

    def wait_until_queued(self) -> None:
        """Only what is not pinned makes the CPU wait."""
        if self._staged:
            self._events, self._staged = [future.result() for future in self._staged], ()

    def precede(self, stream: Stream) -> None:
        self.wait_until_queued()
        for event in self._events:
            stream.wait_event(event)


class Transport:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.staging: Staging | None = None

    def send(self, parcels: Sequence[Parcel], target: torch.Tensor, gates: Sequence[Gate]) -> Arrival:
        """Lays them end to end. Each piece waits for its own part of the target alone."""
        runs = _runs(parcels)
        if self.staging is not None and not all(run.home.is_pinned for run in runs):
            return self._stage(self.staging, runs, target, gates)
        start, after, arrived = 0, list[Event](), []
        for gate in gates:
            after += gate.events
            if gate.end == len(target) or min(gate.end - start, len(target) - gate.end) >= _SMALLEST_PIECE:
                sources = _clip(runs, start, gate.end)
                arrived = [self.gpu.upload([(target[at : at + len(each)], each) for at, each in sources], after)]
                start, after = gate.end, []
        return Arrival(arrived)

    def finish(self) -> None:
        """Waits for every upload, and for all that the GPU computes."""
        if self.staging is not None:
            self.staging.drain()
        self.gpu.synchronize()

    def _stage(self, staging: Staging, runs: Sequence[_Run], target: torch.Tensor, gates: Sequence[Gate]) -> Arrival:
        staged = []
        gate_starts = [0, *(gate.end for gate in gates)]
        for start in range(0, len(target), staging.slot_size):
            end = min(start + staging.slot_size, len(target))
            in_the_way = [gate for low, gate in zip(gate_starts, gates, strict=False) if low < end and start < gate.end]
            sources = [(at - start, source) for at, source in _clip(runs, start, end)]
            staged.append(staging.send(target[start:end], sources, [e for gate in in_the_way for e in gate.events]))
        return Arrival(staged=staged)


def _runs(parcels: Sequence[Parcel]) -> list[_Run]:
    """Spans that follow one another in RAM as they do on the GPU are one run."""
    runs: list[_Run] = []
    offset = 0
    for span in (span for parcel in parcels for span in parcel.spans):
        last = runs[-1] if runs else None
        if last and last.home.ram is span.home.ram and span.home.start - last.home.start == offset - last.offset:
            runs[-1] = last._replace(nbytes=offset + span.nbytes - last.offset)
        else:
            runs.append(_Run(offset, span.nbytes, span.home))
        offset += aligned(span.nbytes)
    return runs


def _clip(runs: Sequence[_Run], start: int, end: int) -> list[tuple[int, torch.Tensor]]:
    """The RAM for that part of the target, with each piece's offset in the target."""
    pieces = []
    for offset, nbytes, home in runs:
        low, high = max(offset, start), min(offset + nbytes, end)
        if low < high:
            pieces.append((low, home.ram[home.start + low - offset : home.start + high - offset]))
    return pieces
