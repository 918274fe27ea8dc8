"""Uploads weight groups on the side stream, in as few copies as their places in RAM allow."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from mmgp.offload.gpu import Event, Gpu, Stream
from mmgp.offload.transfer.staging import StagingRing
from mmgp.offload.weights.groups import HostLocation, WeightGroup, aligned
from mmgp.sizes import MIB

LARGEST_BATCH = 64 * MIB  # A copy that is longer than this reaches no higher bandwidth.
_SMALLEST_PIECE = 8 * MIB


class ReuseFence(NamedTuple):
    """Says that a target's bytes, from the previous fence up to `end`, may be overwritten once `events` complete."""

    end: int
    events: Sequence[Event]


class _Run(NamedTuple):
    offset: int
    nbytes: int
    location: HostLocation


class PendingUpload:
    """An upload that has been started. Staging threads may still have to queue parts of it on the GPU."""

    def __init__(
        self, gpu: Gpu | None = None, events: Sequence[Event] = (), staged: Sequence[Future[Event]] = ()
    ) -> None:
        self._gpu = gpu
        self._events = events
        self._staged = staged

    def wait_until_queued(self) -> None:
        """Waits until the whole upload is queued on the GPU. Only pageable weights make the CPU wait."""
        if self._staged:
            self._events, self._staged = [future.result() for future in self._staged], ()

    def make_wait(self, stream: Stream) -> None:
        """Makes later work on the stream wait for the upload."""
        self.wait_until_queued()
        if self._gpu is not None:
            self._gpu.wait_for(self._events, stream)


class Uploader:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.staging: StagingRing | None = None

    def send(self, groups: Sequence[WeightGroup], target: torch.Tensor, fences: Sequence[ReuseFence]) -> PendingUpload:
        """Uploads the groups end to end into `target`. Each piece waits only for the fences of its own part."""
        runs = _runs(groups)
        if self.staging is not None and not all(run.location.is_pinned for run in runs):
            return self._send_staged(self.staging, runs, target, fences)
        start, after, done = 0, list[Event](), []
        for fence in fences:
            after += fence.events
            if fence.end == len(target) or min(fence.end - start, len(target) - fence.end) >= _SMALLEST_PIECE:
                sources = _clip(runs, start, fence.end)
                done = [self.gpu.upload([(target[at : at + len(each)], each) for at, each in sources], after)]
                start, after = fence.end, []
        return PendingUpload(self.gpu, done)

    def send_to_new_memory(self, group: WeightGroup) -> tuple[torch.Tensor, PendingUpload]:
        memory = self.gpu.empty(group.nbytes)
        return memory, self.send([group], memory, [ReuseFence(group.nbytes, [self.gpu.mark()])])

    def finish(self) -> None:
        """Waits for every upload, and for all that the GPU computes."""
        if self.staging is not None:
            self.staging.drain()
        self.gpu.synchronize()

    def _send_staged(
        self, staging: StagingRing, runs: Sequence[_Run], target: torch.Tensor, fences: Sequence[ReuseFence]
    ) -> PendingUpload:
        staged = []
        fence_starts = [0, *(fence.end for fence in fences)]
        for start in range(0, len(target), staging.slot_size):
            end = min(start + staging.slot_size, len(target))
            overlapping = [
                fence for low, fence in zip(fence_starts, fences, strict=False) if low < end and start < fence.end
            ]
            sources = [(at - start, source) for at, source in _clip(runs, start, end)]
            staged.append(staging.send(target[start:end], sources, [e for fence in overlapping for e in fence.events]))
        return PendingUpload(self.gpu, staged=staged)


def _runs(groups: Sequence[WeightGroup]) -> list[_Run]:
    """Joins into one run the slices that follow one another in RAM as they will on the GPU."""
    runs: list[_Run] = []
    offset = 0
    for host_slice in (host_slice for group in groups for host_slice in group.slices):
        last = runs[-1] if runs else None
        if (
            last
            and last.location.ram is host_slice.location.ram
            and host_slice.location.start - last.location.start == offset - last.offset
        ):
            runs[-1] = last._replace(nbytes=offset + host_slice.nbytes - last.offset)
        else:
            runs.append(_Run(offset, host_slice.nbytes, host_slice.location))
        offset += aligned(host_slice.nbytes)
    return runs


def _clip(runs: Sequence[_Run], start: int, end: int) -> list[tuple[int, torch.Tensor]]:
    """Returns the pieces of RAM that fill the target from `start` to `end`, each with its offset in the target."""
    pieces = []
    for offset, nbytes, location in runs:
        low, high = max(offset, start), min(offset + nbytes, end)
        if low < high:
            pieces.append((low, location.ram[location.start + low - offset : location.start + high - offset]))
    return pieces
