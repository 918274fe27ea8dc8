"""The Python functions that the allocator asks to free VRAM: first mmgp's reclaim hooks, then the user's callback.

The user's callback must come before any spill, so setting one turns off spilling ahead of a shortage. A reclaim hook
leaves that on.
"""

import atexit
import contextlib
import weakref
from collections.abc import Callable

from mmgp._telemetry import events
from mmgp._torch import callbacks
from mmgp.native import abi
from mmgp.native.vmm_alloc import Core
from mmgp.sizes import in_words

Callback = Callable[[int, int], int | None]


class Pressure:
    """Each time that the allocator asks for memory, it records one "pressure" event."""

    def __init__(self) -> None:
        self._callback: Callback | None = None
        self._hooks: list[weakref.WeakMethod[Callback]] = []
        self._core: Core | None = None
        # These two are never replaced, because another thread may be running them.
        self._native_callback = abi.PressureCallback(self._run_callback)
        self._native_hook = abi.PressureCallback(self._run_hooks)

    def attach(self, core: Core) -> None:
        self._core = core
        callbacks.guard_entry(self._run_callback)
        callbacks.guard_entry(self._run_hooks)
        self.set_callback(self._callback)
        self._set_hooks(self._hooks)
        atexit.register(self._detach)

    def set_callback(self, callback: Callback | None) -> None:
        self._callback = callback
        if self._core is not None:
            self._core.pressure.set_callback(None if callback is None else self._native_callback)

    def add_reclaim_hook(self, method: Callback) -> None:
        """`method(size, device)` returns the bytes that it freed. It must be bound, and its object is held weakly."""
        self._set_hooks([*(each for each in self._hooks if each()), weakref.WeakMethod(method)])

    def remove_reclaim_hook(self, method: Callback) -> None:
        self._set_hooks([each for each in self._hooks if each() not in (None, method)])

    def _set_hooks(self, hooks: list[weakref.WeakMethod[Callback]]) -> None:
        self._hooks = hooks
        if self._core is None:
            return
        if hooks:
            self._core.pressure.add_reclaim_hook(self._native_hook)
        else:
            self._core.pressure.remove_reclaim_hook(self._native_hook)

    def _detach(self) -> None:
        """Runs at exit, because native threads may allocate after the interpreter has gone."""
        with contextlib.suppress(RuntimeError):  # A forked child cannot allocate.
            self._set_hooks([])
            self.set_callback(None)

    def _run_hooks(self, size: int, device: int) -> int:
        should_retry = False
        with callbacks.contained("Freeing VRAM that mmgp holds"):
            freed = 0
            for hook in (each() for each in self._hooks):
                if hook is not None and freed <= 0:
                    freed = int(hook(size, device) or 0)
            if freed > 0 or self._callback is None:  # Otherwise the callback comes next, and records the event.
                _record_event(size, device, freed)
            should_retry = freed > 0
        return int(should_retry)

    def _run_callback(self, size: int, device: int) -> int:
        should_retry = False
        with callbacks.contained("The pressure callback"):
            callback = self._callback
            freed = 0 if callback is None else int(callback(size, device) or 0)
            _record_event(size, device, freed)
            should_retry = freed > 0
        return int(should_retry)


def _record_event(size: int, device: int, freed: int) -> None:
    events.record("pressure", f"{in_words(size)} wanted on GPU {device}", size=size, device=device, freed=freed)
