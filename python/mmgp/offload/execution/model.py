"""Tracks which of one model's weights are on the GPU, and loads and evicts those that stay there."""

import dataclasses
import warnings
from collections.abc import Collection, Iterable

import torch
from torch import nn

from mmgp._telemetry import recorder
from mmgp.allocator import events
from mmgp.offload.execution.preload import ActivationEstimator
from mmgp.offload.execution.streaming import Streamer
from mmgp.offload.gpu import Event
from mmgp.offload.options import ModelOptions
from mmgp.offload.planning.plan import Placement
from mmgp.offload.planning.planner import Planner, Vram
from mmgp.offload.transfer.prefetch import PrefetchBuffer
from mmgp.offload.transfer.uploader import Uploader
from mmgp.offload.weights import discovery
from mmgp.offload.weights.device_copy import DeviceCopy, DeviceCopyTable
from mmgp.offload.weights.groups import WeightGroup, bytes_in
from mmgp.offload.weights.model_weights import ModelWeights
from mmgp.sizes import Size, in_words


class OffloadedModel:
    """Holds the GPU state of one model. Only the scheduler changes it.

    A weight group is on the GPU in one of three ways. A fixed group stays for as long as the model is loaded. A
    preloaded group stays until its VRAM is needed. A streamed group is uploaded for each use, normally into the
    prefetch buffer. A step is one outermost call of an entry point other than `generate`.

    `held_by_others` is always the VRAM that the weights of the other loaded models take, and `kept_by_others` is the
    groups that those models use.
    """

    def __init__(
        self, name: str, module: nn.Module, options: ModelOptions, uploader: Uploader, copies: DeviceCopyTable
    ) -> None:
        self.name = name
        self.module = module
        self.options = options
        self.is_stale = False
        self.is_in_step = False
        self.fixed: list[WeightGroup] = []
        self.preloaded: list[WeightGroup] = []
        self._uploader = uploader
        self._gpu = uploader.gpu
        self._copies = copies
        self._estimator = ActivationEstimator(self._gpu.device) if options.preloads else None
        self._loaded: Event | None = None
        self._steps = 0
        self._has_warned = False
        blocks = discovery.blocks_to_compile(module)
        self._compiled_kinds = {type(each) for each in blocks if options.compiled or each._compiled_call_impl}
        self.set_weights(ModelWeights())

    def set_weights(self, weights: ModelWeights) -> None:
        """Plans for these weights. The model must not be loaded."""
        self.weights = weights
        self.blocks = set(discovery.blocks_to_compile(self.module))
        compiled = [weights.layers_under(each) for each in weights.layers_of if self._is_compiled_as_one(each)]
        together = {group: bytes_in(layers) for layers in compiled for group in layers}
        pairs = zip(weights.layers, weights.sizes, strict=True)
        sizes = [dataclasses.replace(size, compiled_bytes=together.get(group, 0)) for group, size in pairs]
        self._planner = Planner(sizes, bytes_in(weights.tiny), self.options)
        self.streamer = Streamer(weights, self._uploader, self._copies)

    def is_too_large_to_compile(self, module: nn.Module) -> bool:
        """Returns whether the module is the model, or has several blocks. If it streams, it is compiled in parts."""
        is_root = module in (self.module, getattr(self.module, "_orig_mod", None))
        return is_root or sum(each in self.blocks for each in module.modules() if each is not module) > 1

    def _is_compiled_as_one(self, module: nn.Module) -> bool:
        return type(module) in self._compiled_kinds and not self.is_too_large_to_compile(module)

    def forget_weights(self) -> None:
        for group in self.weights.groups:
            group.dissolve()
        self.set_weights(ModelWeights())

    def note_compiled(self, module: nn.Module) -> None:
        """Says that all layers under such a module are needed at once. The next plan makes room for that."""
        if self.streams and type(module) not in self._compiled_kinds:
            self._compiled_kinds.add(type(module))
            self.is_stale = True

    @property
    def streams(self) -> bool:
        return self.streamer.buffer is not None

    @property
    def nbytes(self) -> int:
        """The VRAM that the model's resident weights and its prefetch buffer take."""
        buffer = self.streamer.buffer
        return bytes_in(self.fixed) + bytes_in(self.preloaded) + (buffer.nbytes if buffer else 0)

    def room_beyond_plan(self) -> int:
        """Returns the VRAM that weights may take for one operation. A budget leaves none."""
        return 0 if self.options.budget not in (None, Size()) else self._gpu.memory()[0] + bytes_in(self.preloaded)

    def describe(self) -> str:
        """Tells the user how large the model is, and how it would be placed if it were alone on the GPU."""
        groups, placement = self.weights.groups, self._place(0)
        pinned = bytes_in(each for each in groups if each.is_pinned)
        text = f"{self.name} has {in_words(bytes_in(groups))}, of which {in_words(pinned)} is pinned."
        if not placement.buffer_size:
            return f"{text} It comes to the GPU whole."
        stays = bytes_in(self.weights.tiny) + bytes_in(self.weights.layers[each] for each in placement.resident)
        more = ", and later as much as the work leaves room for" if self._estimator else ""
        kept = f"{in_words(stays)} stays there{more}"
        return f"{text} It streams through {in_words(placement.buffer_size)} of VRAM, and {kept}."

    def _vram(self, held_by_others: int) -> Vram:
        return Vram(*self._gpu.memory(), held_by_others)

    def _place(self, held_by_others: int) -> Placement:
        """Asks the planner for a placement, and warns once if a model that should come whole does not fit."""
        vram = self._vram(held_by_others)
        if self._planner.is_forced_to_stream(vram) and not self._has_warned:
            self._has_warned = True
            size, cap = in_words(self._planner.model_bytes), in_words(max(self._planner.cap(vram), 0))
            text = f"{self.name} takes {size}, and weights may have {cap} of the VRAM"
            warnings.warn(f"{text}, so it is streamed block by block.", RuntimeWarning, stacklevel=2)
        return self._planner.place(vram)

    def load(self, held_by_others: int) -> None:
        """Uploads the fixed groups, and allocates the prefetch buffer if any layer is streamed."""
        placement = self._place(held_by_others)
        recorder.begin_phase(self.name)
        self._steps = 0
        self._make_resident(
            [*self.weights.tiny, *(self.weights.layers[each] for each in sorted(placement.resident))], self.fixed
        )
        if placement.buffer_size:
            self.streamer.start(placement.buffer_size, prefetches=self.options.window != 0)
        events.record("load", f"{self.name} takes {in_words(self.nbytes)} of VRAM", model=self.name, size=self.nbytes)

    def unload(self, kept_by_others: Collection[WeightGroup]) -> None:
        """Frees the model's VRAM, which the GPU must have finished using. It can be repeated after an interruption."""
        for group in self.weights.groups:
            if group in self._copies and group not in kept_by_others:
                self._copies[group].flush()
                del self._copies[group]
        self.streamer.stop()
        self.fixed, self.preloaded, self._loaded, self.is_in_step = [], [], None, False

    def in_use(self) -> set[WeightGroup]:
        return {*self.fixed, *self.preloaded, *self.streamer.groups()}

    def enter(self) -> list[DeviceCopy]:
        """Swaps the fixed weights in for a whole call, so that any code can read them.

        The caller must swap the returned copies out again.
        """
        self._gpu.current_stream().wait_event(self._loaded)
        copies = [self._copies[group] for group in self.fixed if group in self._copies]
        for copy in copies:
            copy.swap_in()
        return copies

    def begin_step(self, held_by_others: int) -> None:
        """Preloads more layers if the earlier steps have left VRAM unused, and starts to measure this step."""
        self.is_in_step = True
        if self.streamer.buffer is not None and self._estimator is not None:
            if self._steps:
                self._preload_more(self.streamer.buffer, self._estimator, held_by_others)
            self._estimator.begin_step()
        self.streamer.begin_step()

    def end_step(self) -> None:
        self.is_in_step = False
        self._steps += 1
        if self.streamer.buffer is not None:
            if self._estimator is not None:
                self._estimator.end_step()
            self.streamer.end_step()

    def evict_preloaded(self, wanted: int, kept_by_others: Collection[WeightGroup]) -> int:
        """Evicts idle preloaded layers, the latest first, until `wanted` bytes are free. Returns the bytes freed."""
        freed = 0
        for group in self.preloaded[::-1]:
            copy = self._copies.get(group)
            if freed < wanted and copy is not None and not copy.users and group not in kept_by_others:
                if not freed:
                    self._gpu.synchronize()  # Any stream may still be reading the layers.
                copy.flush()
                del self._copies[group]
                self.preloaded.remove(group)
                freed += group.nbytes
        if self._estimator is not None:
            self._estimator.note_evicted(freed)
        return freed

    def _preload_more(self, buffer: PrefetchBuffer, estimator: ActivationEstimator, held_by_others: int) -> None:
        layers = self.weights.layers
        candidates = self._planner.preload_candidates(
            lambda at: layers[at] not in self._copies and self.streamer.may_be_used(layers[at])
        )
        if candidates:
            vram = self._vram(held_by_others)
            room = estimator.room_for_weights(vram.spare)
            if chosen := self._planner.choose_preload(candidates, vram, self.nbytes, room):
                try:
                    self._make_resident([layers[each] for each in chosen], self.preloaded)
                except torch.cuda.OutOfMemoryError:  # Another thread or process has taken the VRAM meanwhile.
                    estimator.increase_margin()
                buffer.cancel_predictions()

    def _make_resident(self, groups: Iterable[WeightGroup], kept: list[WeightGroup]) -> None:
        """Uploads the groups that are not on the GPU, and appends all that are now resident to `kept`."""
        uploads, copies = [], []
        for group in groups:
            if group not in self._copies:
                memory, upload = self._uploader.send_to_new_memory(group)
                uploads.append(upload)
                copies.append(DeviceCopy(self._gpu, group, memory, is_resident=True))
            elif self._copies.is_resident(group):
                copies.append(self._copies[group])
        stream = self._gpu.current_stream()
        for upload in uploads:
            upload.make_wait(stream)
        for copy in copies:
            self._copies[copy.group] = copy
            kept.append(copy.group)
        self._loaded = self._gpu.mark()
