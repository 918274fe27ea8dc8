"""Decides which models are on the GPU, and brings a module's weights there around each of its calls."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar, cast

import torch

from mmgp.allocator import events
from mmgp.offload.execution import experts
from mmgp.offload.execution.compiled import CompiledCalls, ToCompile
from mmgp.offload.execution.hook_point import HookPoint
from mmgp.offload.execution.model import OffloadedModel
from mmgp.offload.execution.picking import Way
from mmgp.offload.transfer.uploader import Uploader
from mmgp.offload.weights import inference_only
from mmgp.offload.weights.device_copy import DeviceCopy, DeviceCopyTable, write_back
from mmgp.offload.weights.groups import HostSlice, WeightGroup
from mmgp.sizes import MIB, in_words

T = TypeVar("T")

_STATE_LOCK_SECONDS = 10
_EXTRA_EVICTION = 64 * MIB  # Each eviction waits for the GPU, so it frees extra to put off the next one.


class Scheduler:
    """Runs the calls of all models of one manager, and owns the table of their weights' copies on the GPU.

    One thread at a time has the scheduler, for a whole outermost call. If that call raises, every model is unloaded, so
    that no half-updated state survives. The scheduler is also the placeholders' `Materializer`.
    """

    def __init__(self, uploader: Uploader, refresh: Callable[[], None]) -> None:
        """`refresh` plans the stale models anew."""
        self.models: list[OffloadedModel] = []
        self.active: list[OffloadedModel] = []
        self.copies = DeviceCopyTable()
        self.compiled_calls: dict[OffloadedModel, CompiledCalls] = {}
        self._refresh = refresh
        self._uploader = uploader
        self._gpu = uploader.gpu
        self._call_lock = threading.Lock()
        # This lock is held only briefly, so that `make_room` can run in another thread during a call.
        self._state_lock = threading.RLock()
        self._thread: int | None = None
        self._running: list[OffloadedModel] = []
        # The running modules have acquired these copies, the innermost module last.
        self._acquired: list[tuple[OffloadedModel, DeviceCopy]] = []
        self._needs_recovery = False

    @property
    def is_running(self) -> bool:
        """Whether the calling thread is inside a call of one of the models."""
        return self._thread == threading.get_ident() and bool(self._running)

    def exclusively(self, work: Callable[[], T]) -> T:
        """Runs `work` while no other thread uses the models. Calls can nest. Raises RuntimeError in a graph capture."""
        if self._thread == threading.get_ident():
            return work()
        if self._gpu.is_capturing():
            raise RuntimeError("An offloaded model cannot be captured in a CUDA graph, as its weights move.")
        with self._call_lock:
            try:
                self._thread = threading.get_ident()
                self._recover()
                self._needs_recovery = True
                result = work()
                self._needs_recovery = False
                return result
            finally:
                try:
                    self._recover()
                finally:
                    self._thread = None

    def call(self, point: HookPoint, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Calls a hooked method, with its model loaded and the module's own weights on the GPU."""
        if not self.is_running or self._running[-1] not in point.models:
            return self.exclusively(functools.partial(self._call_model, point, function, args, kwargs))
        model = self._running[-1]
        if point.is_step and not model.is_in_step:
            return self._call_step(model, point, function, args, kwargs)
        held = len(self._acquired)
        try:
            compiled = self.compiled_calls[model]
            if not isinstance(function, ToCompile) and compiled.wants(point):
                function = ToCompile(function, compiled.inherited)
            if isinstance(function, ToCompile):
                return cast(T, compiled.call(point, function, args, kwargs, functools.partial(self._acquire, model)))
            if mixture := model.weights.mixtures.get(point.module):
                with self._state_lock:
                    way = model.streamer.picking.way_for(point.module, mixture, args, kwargs, model.room_beyond_plan)
                    model.streamer.set_picking(way)
            for group in model.weights.layers_of.get(point.module, ()) if point.is_step else ():
                if not model.streamer.picks_from(group):
                    self._acquire(model, group)
            return function(*args, **kwargs)
        finally:
            self._release_down_to(held)

    def load(self, model: OffloadedModel) -> None:
        """Loads the model, after unloading those that `coTenantsMap` does not allow beside it."""
        if not self._running and any(each.is_stale for each in self.models):
            self._refresh()
        if model not in self.active:
            self.unload([each for each in self.active if each.name not in model.options.co_tenants])
            with self._state_lock:
                for other in self.active:  # They preload again at their next step.
                    other.evict_preloaded(other.nbytes, self._in_use_except([other]))
                model.load(self._held_except(model))
                self.active.append(model)

    def unload(self, models: Collection[OffloadedModel]) -> None:
        """Unloads the given models, except for those that are running."""
        if leaving := [each for each in models if each not in self._running]:
            with self._state_lock:
                self._uploader.finish()
                kept = self._in_use_except(leaving)
                for model in leaving:
                    nbytes = model.nbytes
                    model.unload(kept)
                    if model in self.active:
                        self.active.remove(model)
                        events.record(
                            "unload", f"{model.name} leaves {in_words(nbytes)}", model=model.name, size=nbytes
                        )
            self._gpu.empty_cache()

    def make_room(self, size: int, device: int) -> int:
        """Evicts preloaded layers when the allocator is short of `size` bytes, and returns the bytes freed.

        Any thread may call it. Models that are not running lose their layers first.
        """
        if device != self._gpu.device.index or self._gpu.is_capturing():
            return 0
        if not self._state_lock.acquire(timeout=_STATE_LOCK_SECONDS):
            return 0
        try:
            freed = 0
            for model in sorted(self.active, key=lambda each: each in self._running):
                if model.preloaded and freed < size:
                    freed += model.evict_preloaded(size + _EXTRA_EVICTION - freed, self._in_use_except([model]))
            return freed
        finally:
            self._state_lock.release()

    @contextlib.contextmanager
    def materialize(self, host_slice: HostSlice, edits: bool) -> Iterator[tuple[torch.UntypedStorage, int]]:
        held = len(self._acquired)
        try:
            with self._state_lock:
                copy = self._copy_of(host_slice.group)
                memory = copy.bytes_of(host_slice) if copy else host_slice.tensor.to(self._gpu.device, copy=True)
                place = (copy.storage(), host_slice.offset) if copy else (memory.untyped_storage(), 0)
            try:
                yield place
            finally:
                if edits:
                    write_back(self._gpu, host_slice, memory)
        finally:
            self._release_down_to(held)

    def address(self, host_slice: HostSlice) -> int | None:
        if not self.is_running or host_slice.group not in self._running[-1].weights:
            return None
        return self._acquire(self._running[-1], host_slice.group).bytes_of(host_slice).data_ptr()

    def note_replaced(self, host_slice: HostSlice) -> None:
        for model in self.models:
            model.is_stale |= host_slice.group in model.weights.groups

    def picks_from(self, host_slice: HostSlice) -> experts.ExpertPicker | None:
        if not (self.is_running and (streamer := self._running[-1].streamer).picks_from(host_slice.group)):
            return None
        return experts.ExpertPicker(self._uploader, reads_in_place=streamer.picking.way is Way.IN_PLACE)

    def _copy_of(self, group: WeightGroup) -> DeviceCopy | None:
        """Returns the group's copy on the GPU, if it has one. A layer of the running model is acquired for this."""
        if self.is_running and group in self._running[-1].weights:
            return self._acquire(self._running[-1], group)
        if group in self.copies and not self.is_running:
            self._gpu.synchronize()  # The copy may have been uploaded for another stream.
        return self.copies.get(group)

    def _call_model(self, point: HookPoint, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        model = next((each for each in point.models if each in self.active), point.models[0])
        self.load(model)
        swapped = [] if model in self._running else model.enter()
        self._running.append(model)
        try:
            with inference_only.no_saved_tensors(model.name):
                return self.call(point, function, args, kwargs)
        finally:
            self._running.pop()
            for copy in swapped:
                copy.swap_out()

    def _call_step(
        self, model: OffloadedModel, point: HookPoint, function: Callable[..., T], args: Any, kwargs: Any
    ) -> T:
        try:
            with self._state_lock:
                model.begin_step(self._held_except(model))
            return self.call(point, function, args, kwargs)
        finally:
            with self._state_lock:
                model.end_step()

    def _acquire(self, model: OffloadedModel, group: WeightGroup) -> DeviceCopy:
        with self._state_lock:
            copy = model.streamer.acquire(group)
        self._acquired.append((model, copy))
        return copy

    def _release_down_to(self, count: int) -> None:
        while len(self._acquired) > count:
            model, copy = self._acquired.pop()
            with self._state_lock:
                model.streamer.release(copy, is_last=len(self._acquired) == count)

    def _held_except(self, model: OffloadedModel) -> int:
        return sum(each.nbytes for each in self.active if each is not model)

    def _in_use_except(self, models: Collection[OffloadedModel]) -> set[WeightGroup]:
        return {group for each in self.active if each not in models for group in each.in_use()}

    def _recover(self) -> None:
        """Unloads every model if the last exclusive call did not finish."""
        if self._needs_recovery:
            self._running, self._acquired = [], []
            self.unload(self.models)
            self._needs_recovery = False
