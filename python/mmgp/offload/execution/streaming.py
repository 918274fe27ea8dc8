"""Brings one model's streamed layers to the GPU for each use, and lets go of them afterwards."""

from collections.abc import Collection

import torch

from mmgp.offload.execution.picking import Picking, Way
from mmgp.offload.planning.order import LayerOrder
from mmgp.offload.transfer import pinning
from mmgp.offload.transfer.prefetch import PrefetchBuffer, UploadBatch
from mmgp.offload.transfer.uploader import Uploader
from mmgp.offload.weights.device_copy import DeviceCopy, DeviceCopyTable
from mmgp.offload.weights.groups import WeightGroup
from mmgp.offload.weights.model_weights import ModelWeights

_GROWTH_BEFORE_REORDERING = 1.25


class Streamer:
    """Serves one plan of a model. What it learns about the order of the layers outlasts an unload."""

    def __init__(self, weights: ModelWeights, uploader: Uploader, copies: DeviceCopyTable) -> None:
        self.buffer: PrefetchBuffer | None = None
        self.picking = Picking(weights)
        self._layers = weights.layers
        self._uploader = uploader
        self._gpu = uploader.gpu
        self._copies = copies
        self._order = LayerOrder(weights.layers)
        self._ordered = 0  # This many layers had been used when pinned RAM was last reordered.
        self._streamed: dict[DeviceCopy, UploadBatch] = {}  # This tells which upload brought each streamed copy.
        self._released: set[DeviceCopy] = set()
        self._idle: dict[WeightGroup, DeviceCopy] = {}  # These hold no VRAM of their own, and can be reused.
        self._has_cached_experts = False

    def start(self, buffer_size: int, prefetches: bool) -> None:
        self.picking.way = Way.STREAM
        self.buffer = PrefetchBuffer(self._uploader, buffer_size, self._order, self._copies.is_resident, prefetches)

    def stop(self) -> None:
        self.buffer, self.picking.way = None, Way.STREAM
        self._streamed, self._released, self._idle = {}, set(), {}

    def groups(self) -> Collection[WeightGroup]:
        """Returns the streamed groups that are on the GPU now."""
        return [copy.group for copy in self._streamed]

    def may_be_used(self, group: WeightGroup) -> bool:
        return any(
            group in each for each in (self._order.first_uses, self.picking.order.first_uses, self.picking.experts)
        )

    def set_picking(self, way: Way) -> None:
        if self.buffer is not None:
            was_on, self.picking.way = self.picking.is_on, way
            if self.picking.is_on != was_on:
                self._has_cached_experts = False
                self.buffer.follow(self._order if was_on else self.picking.order)

    def picks_from(self, group: WeightGroup) -> bool:
        """Returns whether the group's module should keep its placeholders for this call."""
        return (
            self.buffer is not None
            and self.picking.keeps_placeholders(group)
            and not (group in self._copies or self.buffer.holds(group))
        )

    def acquire(self, group: WeightGroup) -> DeviceCopy:
        """Puts the group's GPU tensors in its modules until `release`, and uploads them first if necessary."""
        if self.buffer is not None and not self.picking.is_on:
            self._order.record(group)
        elif self.buffer is not None and group not in self.picking.experts:
            self.picking.order.record(group)
        copy = self._copies.get(group) or self._stream_in(group)
        copy.swap_in()
        if copy in self._streamed:
            self._streamed[copy].record_reader(self._gpu.current_stream())
            self._prefetch()
        return copy

    def release(self, copy: DeviceCopy, is_last: bool) -> None:
        """Layers that end together are replaced after the last, because single holes would fragment the buffer."""
        copy.swap_out()
        if copy in self._streamed:
            self._released.add(copy)
        if is_last and self._released:
            self._prefetch()

    def begin_step(self) -> None:
        """Keeps experts in the prefetch buffer while tokens pick, unless other layers stream through it."""
        if self.buffer is None or not self.picking.is_on or self._has_cached_experts:
            return
        if all(map(self._copies.is_resident, self.picking.order.first_uses)):
            self._has_cached_experts = True
            self.buffer.cache(
                [each for each in self._layers if each in self.picking.experts and each not in self._copies]
            )

    def end_step(self) -> None:
        """Reorders pinned RAM if many layers have been used for the first time."""
        is_read_in_place = any(copy.group in self.picking.experts for copy in self._streamed)
        if not is_read_in_place and len(self._order.first_uses) > _GROWTH_BEFORE_REORDERING * self._ordered:
            self._ordered = len(self._order.first_uses)
            pinning.reorder_by_use(self._uploader, self._layers, self._order.first_uses)

    def _stream_in(self, group: WeightGroup) -> DeviceCopy:
        self._free_unused()
        memory, batch = self._find_memory(group)
        if copy := self._idle.pop(group, None):
            copy.move_to(memory)
        else:
            copy = DeviceCopy(self._gpu, group, memory, is_resident=False)
        self._copies[group], self._streamed[copy] = copy, batch
        return copy

    def _find_memory(self, group: WeightGroup) -> tuple[torch.Tensor, UploadBatch]:
        """Gets the group from the prefetch buffer or in place, or else uploads it to memory of its own."""
        memory = None
        if self.buffer is not None:
            if self.picking.is_on and group in self.picking.experts:
                if cached := self.buffer.acquire_cached(group):
                    return cached
                memory = self.picking.in_place(group, self._gpu)
            if memory is None and (acquired := self.buffer.acquire(group)):
                return acquired
        batch = UploadBatch()
        batch.ref_count, batch.has_own_memory = 1, memory is None
        if memory is None:
            memory, batch.upload = self._uploader.send_to_new_memory(group)
        return memory, batch

    def _prefetch(self) -> None:
        self._free_unused()
        if self.buffer is not None:
            self.buffer.prefetch()

    def _free_unused(self) -> None:
        """Frees the memory of each released copy that no module uses and no view refers to."""
        if not self._released:
            return
        for copy in [each for each in self._released if not each.users and not each.has_live_views()]:
            copy.flush()
            self._copies.pop(copy.group, None)
            self._released.remove(copy)
            batch = self._streamed.pop(copy)
            batch.record_reader(self._gpu.current_stream())  # This stream may have read a view of the copy.
            batch.release()
            if not batch.has_own_memory:
                self._idle[copy.group] = copy
