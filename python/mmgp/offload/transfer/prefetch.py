"""Uploads a model's streamed layers ahead of their use, into a circular buffer of fixed size."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence

import torch

from mmgp.offload.gpu import Event, Stream
from mmgp.offload.planning.order import LayerOrder
from mmgp.offload.planning.ring_allocator import RingAllocator
from mmgp.offload.transfer.uploader import LARGEST_BATCH, PendingUpload, ReuseFence, Uploader
from mmgp.offload.weights.groups import WeightGroup, bytes_in

_MOST_AHEAD = 256
_LEAST_BATCHES = 4


class UploadBatch:
    """Weight groups that were uploaded together.

    Their memory is not overwritten while `ref_count` is above zero, or before the events in `done` have completed.
    """

    def __init__(self, done: Sequence[Event] = ()) -> None:
        # Each group has its offset in the buffer and its version.
        self.entries: dict[WeightGroup, tuple[int, int]] = {}
        self.upload = PendingUpload()
        self.ref_count = 0
        self.has_own_memory = False
        self._readers: set[Stream] = set()
        self.done = done

    def record_reader(self, stream: Stream) -> None:
        """Makes the stream wait for the upload, and remembers that it reads the batch."""
        if stream not in self._readers:
            self.upload.make_wait(stream)
            self._readers.add(stream)

    def release(self) -> None:
        """Drops one reference. The last one records an event on each stream that has read the batch."""
        if self.ref_count == 1 and self._readers:
            self.done = [stream.record_event() for stream in self._readers]
        self.ref_count -= 1


class PrefetchBuffer:
    def __init__(
        self,
        uploader: Uploader,
        nbytes: int,
        order: LayerOrder[WeightGroup],
        is_resident: Callable[[WeightGroup], bool],
        prefetches: bool,
    ) -> None:
        self.nbytes = nbytes
        self._uploader = uploader
        self._order = order
        self._is_resident = is_resident
        self._prefetches = prefetches
        self._buffer = uploader.gpu.empty(nbytes)
        self._allocator = RingAllocator(nbytes, UploadBatch([uploader.gpu.mark()]), lambda batch: batch.ref_count > 0)
        self._batch_limit = min(LARGEST_BATCH, nbytes // _LEAST_BATCHES)
        # A layer stays cached until it is overwritten, so that one that is called in a loop is uploaded only once.
        self._cached: dict[WeightGroup, UploadBatch] = {}
        # The uploads of these next layers have been started.
        self._prefetched: deque[tuple[WeightGroup, UploadBatch]] = deque()
        self._predicted: deque[WeightGroup] = deque()  # These layers follow, and have no room in the buffer yet.
        self._in_the_way: list[UploadBatch] = []  # The first predicted layer has no room until one of these is idle.

    def acquire(self, group: WeightGroup) -> tuple[torch.Tensor, UploadBatch] | None:
        """Returns the group's bytes and their batch, which the caller must release.

        The group is uploaded now if it was not prefetched. Returns None if the layers in use leave no room for it.
        """
        batch = self._cached_batch(group)
        if self._prefetched and self._prefetched[0] == (group, batch):
            self._prefetched.popleft()
        elif not self._prefetched and self._predicted and self._predicted[0] is group:
            self._predicted.popleft()
            self._in_the_way = []
            batch = self._acquire_batch(group)
        else:
            # The prediction was wrong. The first try overwrites nothing that was prefetched.
            batch = self._acquire_batch(group)
            self.cancel_predictions()
            batch = batch or self._acquire_batch(group)
        return None if batch is None else self._place_of(group, batch)

    def holds(self, group: WeightGroup) -> bool:
        return self._cached_batch(group) is not None

    def acquire_cached(self, group: WeightGroup) -> tuple[torch.Tensor, UploadBatch] | None:
        """Does what `acquire` does for a group that is outside the predicted order, if the buffer still holds it."""
        if (batch := self._cached_batch(group)) is None:
            return None
        batch.ref_count += 1
        return self._place_of(group, batch)

    def cache(self, groups: Sequence[WeightGroup]) -> None:
        """Fills the buffer with the first of these groups, unless it holds as many bytes of them already."""
        ends = itertools.accumulate(group.nbytes for group in groups)
        first = [group for group, end in zip(groups, ends, strict=True) if end <= self.nbytes]
        if bytes_in(filter(self.holds, groups)) < bytes_in(first):
            self.cancel_predictions()
            self._cached.clear()
            self._allocator.rewind()
            for group in first:
                self._upload([group])

    def cancel_predictions(self) -> None:
        """Forgets the predicted layers. Those already uploaded stay usable until their memory is needed."""
        while self._prefetched:
            self._prefetched.pop()[1].release()
        self._predicted.clear()
        self._in_the_way = []
        self._order.rewind()

    def follow(self, order: LayerOrder[WeightGroup]) -> None:
        """Predicts by another order from now on."""
        self._order = order
        self.cancel_predictions()

    def prefetch(self) -> None:
        """Starts to upload the predicted layers, for as long as the buffer has room."""
        if self._in_the_way and all(batch.ref_count for batch in self._in_the_way):
            return
        self._in_the_way = []
        while self._prefetches and len(self._prefetched) < _MOST_AHEAD and (first := self._predict(0)):
            batch = self._cached_batch(first)
            groups = [first] if batch else self._next_groups(first)
            batch = batch or self._upload(groups)
            if batch is None:
                self._in_the_way = self._allocator.busy_owners()
                return
            for _ in groups:
                batch.ref_count += 1
                self._prefetched.append((self._predicted.popleft(), batch))

    def _place_of(self, group: WeightGroup, batch: UploadBatch) -> tuple[torch.Tensor, UploadBatch]:
        offset = batch.entries[group][0]
        return self._buffer[offset : offset + group.nbytes], batch

    def _predict(self, index: int) -> WeightGroup | None:
        """Returns the predicted layer that is `index` places after the prefetched ones, skipping resident layers."""
        while len(self._predicted) <= index:
            group = self._order.predict()
            if group is None:
                return None
            if not self._is_resident(group):
                self._predicted.append(group)
        return self._predicted[index]

    def _next_groups(self, first: WeightGroup) -> list[WeightGroup]:
        """Returns `first` and the predicted layers after it that can share its upload."""
        groups, room, is_pinned = [first], self._batch_limit - first.nbytes, first.is_pinned
        while (group := self._predict(len(groups))) and group.nbytes <= room:
            if group.is_pinned != is_pinned or group in groups or self._cached_batch(group):
                break
            groups.append(group)
            room -= group.nbytes
        return groups

    def _cached_batch(self, group: WeightGroup) -> UploadBatch | None:
        batch = self._cached.get(group)
        return batch if batch and batch.entries[group][1] == group.version else None

    def _acquire_batch(self, group: WeightGroup) -> UploadBatch | None:
        batch = self._cached_batch(group) or self._upload([group])
        if batch:
            batch.ref_count += 1
        return batch

    def _upload(self, groups: Sequence[WeightGroup]) -> UploadBatch | None:
        nbytes = bytes_in(groups)
        start = self._allocator.find(nbytes)
        if start is None:
            return None
        batch, fences, offset = UploadBatch(), [], start
        for part, former in self._allocator.occupy(start, nbytes, batch):
            # A mispredicted upload that is still in the staging ring must not land on top of this one.
            former.upload.wait_until_queued()
            fences.append(ReuseFence(part.end - start, former.done))
            for group in former.entries:
                if self._cached.get(group) is former:
                    del self._cached[group]
        batch.upload = self._uploader.send(groups, self._buffer[start : start + nbytes], fences)
        for group in groups:
            batch.entries[group] = (offset, group.version)
            self._cached[group] = batch
            offset += group.nbytes
        return batch
