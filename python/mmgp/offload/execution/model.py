"""One model's stay on the GPU."""

import warnings
from collections.abc import Collection, Iterable

import torch

from mmgp._telemetry import recorder
from mmgp.allocator import events
from mmgp.offload.execution.preload import ActivationEstimator
from mmgp.offload.gpu import Event
from mmgp.offload.options import ModelOptions
from mmgp.offload.planning import plan
from mmgp.offload.planning.order import LayerOrder
from mmgp.offload.transfer import pinning
from mmgp.offload.transfer.prefetch import PrefetchBuffer, UploadBatch
from mmgp.offload.transfer.uploader import PendingUpload, ReuseFence, Uploader
from mmgp.offload.weights.device_copy import DeviceCopy
from mmgp.offload.weights.groups import WeightGroup, bytes_in
from mmgp.offload.weights.model_weights import ModelWeights
from mmgp.sizes import Size, in_words

_GROWTH_BEFORE_REORDERING = 1.25


class OffloadedModel:
    def __init__(self, name: str, weights: ModelWeights, options: ModelOptions, uploader: Uploader) -> None:
        self.name = name
        self.weights = weights
        self.options = options
        self.is_in_step = False
        self.fixed: list[WeightGroup] = []  # On the GPU for the whole stay.
        self.preloaded: list[WeightGroup] = []  # On the GPU until the room is needed, the last one first.
        self._uploader = uploader
        self._gpu = uploader.gpu
        self._order = LayerOrder(weights.layers)
        self._buffer: PrefetchBuffer | None = None
        self._estimator = ActivationEstimator(self._gpu.device) if options.preloads else None
        self._loaded: Event | None = None
        self._streamed: dict[DeviceCopy, UploadBatch] = {}  # Its copies that are not resident.
        self._released: set[DeviceCopy] = set()
        self._steps = 0
        self._ordered = 0  # How many layers had been used when RAM was last put in order.
        self._has_warned = False

    @property
    def nbytes(self) -> int:
        """Of VRAM."""
        return bytes_in(self.fixed) + bytes_in(self.preloaded) + (self._buffer.nbytes if self._buffer else 0)

    def describe(self) -> str:
        groups, placement = self.weights.groups, self._placement(0)
        pinned = bytes_in(each for each in groups if each.is_pinned)
        text = f"{self.name} has {in_words(bytes_in(groups))}, of which {in_words(pinned)} is pinned."
        if not placement.buffer_size:
            return f"{text} It comes to the GPU whole."
        stays = bytes_in(self.weights.tiny) + bytes_in(self.weights.layers[each] for each in placement.resident)
        more = ", and later as much as the work leaves room for" if self._estimator else ""
        kept = f"{in_words(stays)} stays there{more}"
        return f"{text} It streams through {in_words(placement.buffer_size)} of VRAM, and {kept}."

    def _placement(self, held_by_others: int) -> plan.Placement:
        sizes, tiny, window = self.weights.sizes, bytes_in(self.weights.tiny), self.options.window
        spare, total = self._gpu.memory()
        budget, cap = self.options.budget, self._cap(spare + held_by_others, total) - held_by_others
        whole = bytes_in(self.weights.groups)
        if budget == Size() and whole > cap:
            if not self._has_warned:
                self._has_warned = True
                text = f"{self.name} takes {in_words(whole)}, and weights may have {in_words(max(cap, 0))} of the VRAM"
                warnings.warn(f"{text}, so it is streamed block by block.", RuntimeWarning, stacklevel=2)
            budget = None if self._estimator else budget
        wanted = tiny + plan.wanted_buffer_size(sizes, window) if budget is None else budget.of(total)
        return plan.place(sizes, min(whole if budget == Size() else wanted, cap) - tiny, window)

    def load(self, held_by_others: int) -> None:
        placement = self._placement(held_by_others)
        recorder.begin_phase(self.name)
        self._steps = 0
        self._make_resident(
            [*self.weights.tiny, *(self.weights.layers[each] for each in sorted(placement.resident))], self.fixed
        )
        if placement.buffer_size:
            self._buffer = PrefetchBuffer(self._uploader, placement.buffer_size, self._order, self.options.window != 0)
        events.record("load", f"{self.name} takes {in_words(self.nbytes)} of VRAM", model=self.name, size=self.nbytes)

    def unload(self, kept_by_others: Collection[WeightGroup]) -> None:
        """The GPU must have finished with it. It can be repeated after an interruption."""
        for group in self.weights.groups:
            if group.copy is not None and group not in kept_by_others:
                group.copy.flush()
                group.copy = None
        self.fixed, self.preloaded, self._streamed, self._released = [], [], {}, set()
        self._buffer, self._loaded, self.is_in_step = None, None, False

    def in_use(self) -> set[WeightGroup]:
        return {*self.fixed, *self.preloaded, *(copy.group for copy in self._streamed)}

    def enter(self) -> list[DeviceCopy]:
        """Shows the fixed weights for a whole call, so that any code can read them. The caller hides them."""
        self._gpu.current_stream().wait_event(self._loaded)
        copies = [group.copy for group in self.fixed if group.copy is not None]
        for copy in copies:
            copy.swap_in()
        return copies

    def acquire(self, group: WeightGroup) -> DeviceCopy:
        """Gives its modules the real tensors, until `give_back`."""
        if self._buffer is not None:
            self._order.record(group)
        copy = group.copy or self._stream_in(group)
        copy.swap_in()
        if copy in self._streamed:
            self._streamed[copy].record_reader(self._gpu.current_stream())
            self._prefetch()
        return copy

    def release(self, copy: DeviceCopy) -> None:
        copy.swap_out()
        if copy in self._streamed:
            self._released.add(copy)
            self._prefetch()

    def begin_step(self, held_by_others: int) -> None:
        self.is_in_step = True
        if self._buffer is not None and self._estimator is not None:
            if self._steps:
                self._preload_more(self._buffer, self._estimator, held_by_others)
            self._estimator.begin_step()

    def end_step(self) -> None:
        self.is_in_step = False
        self._steps += 1
        if self._buffer is not None:
            if self._estimator is not None:
                self._estimator.end_step()
            if len(self._order.first_uses) > _GROWTH_BEFORE_REORDERING * self._ordered:
                self._ordered = len(self._order.first_uses)
                pinning.reorder_by_use(self._uploader, self.weights.layers, self._order.first_uses)

    def evict_preloaded(self, wanted: int, kept_by_others: Collection[WeightGroup]) -> int:
        """Gives up preloaded layers, and returns their bytes."""
        freed = 0
        for group in self.preloaded[::-1]:
            copy = group.copy
            if freed < wanted and copy is not None and not copy.users and group not in kept_by_others:
                if not freed:
                    self._gpu.synchronize()  # Any stream may still read them.
                copy.flush()
                group.copy = None
                self.preloaded.remove(group)
                freed += group.nbytes
        if self._estimator is not None:
            self._estimator.note_evicted(freed)
        return freed

    def _cap(self, usable: int, total: int) -> int:
        return plan.cap_on_weights(min(usable, total), self.options.largest_share, self.options.working.of(total))

    def _preload_more(self, buffer: PrefetchBuffer, estimator: ActivationEstimator, held_by_others: int) -> None:
        layers, used = self.weights.layers, self._order.first_uses
        candidates = [each for each in self.weights.ranking if layers[each].copy is None and layers[each] in used]
        if candidates:
            (spare, total), held = self._gpu.memory(), self.nbytes + held_by_others
            room = min(estimator.room_for_weights(spare), self._cap(spare + held, total) - held)
            if chosen := plan.fill(self.weights.sizes, candidates, room):
                try:
                    self._make_resident([layers[each] for each in chosen], self.preloaded)
                except torch.cuda.OutOfMemoryError:  # Someone else has taken the room meanwhile.
                    estimator.increase_margin()
                buffer.cancel_predictions()

    def _make_resident(self, groups: Iterable[WeightGroup], kept: list[WeightGroup]) -> None:
        uploads, copies = [], []
        for group in groups:
            if group.copy is None:
                memory = self._gpu.empty(group.nbytes)
                uploads.append(self._send(group, memory))
                copies.append(DeviceCopy(self._gpu, group, memory, is_resident=True))
            elif group.is_resident:
                copies.append(group.copy)
        stream = self._gpu.current_stream()
        for upload in uploads:
            upload.make_wait(stream)
        for copy in copies:
            copy.group.copy = copy
            kept.append(copy.group)
        self._loaded = self._gpu.mark()

    def _stream_in(self, group: WeightGroup) -> DeviceCopy:
        self._free_unused()
        acquired = self._buffer.acquire(group) if self._buffer else None
        memory, batch = acquired or (self._gpu.empty(group.nbytes), UploadBatch())
        if not acquired:
            batch.upload, batch.ref_count = self._send(group, memory), 1
        copy = group.copy = DeviceCopy(self._gpu, group, memory, is_resident=False)
        self._streamed[copy] = batch
        return copy

    def _prefetch(self) -> None:
        self._free_unused()
        if self._buffer is not None:
            self._buffer.prefetch()

    def _free_unused(self) -> None:
        """Frees the room of each copy that nothing refers to any more."""
        for copy in [each for each in self._released if not each.users and not each.has_live_views()]:
            copy.flush()
            copy.group.copy = None
            self._released.remove(copy)
            batch = self._streamed.pop(copy)
            batch.record_reader(self._gpu.current_stream())  # A view of it may have been.
            batch.release()

    def _send(self, group: WeightGroup, memory: torch.Tensor) -> PendingUpload:
        return self._uploader.send([group], memory, [ReuseFence(group.nbytes, [self._gpu.mark()])])
