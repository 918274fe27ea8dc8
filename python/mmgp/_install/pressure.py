"""Carries the core's call for room to mmgp's own caches, and then to the application's function."""

import atexit
import weakref
from collections.abc import Callable

from mmgp._telemetry import events
from mmgp._torch import callbacks
from mmgp.native import abi
from mmgp.native.vmm_alloc import Core
from mmgp.sizes import in_words

Callback = Callable[[int, int], int | None]


class Pressure:
    def __init__(self) -> None:
        self._callback: Callback | None = None
        self._caches: list[weakref.WeakMethod[Callback]] = []
        self._core: Core | None = None
        self._entry = abi.PressureCallback(self._relieve)  # Never replaced: another thread may be inside it.

    def attach(self, core: Core) -> None:
        self._core = core
        callbacks.guard_entry(self._relieve)
        self.set(self._callback)
        atexit.register(self._detach)

    def set(self, callback: Callback | None) -> None:
        self._callback = callback
        if self._core is not None:
            is_wanted = callback is not None or self._caches
            self._core.set_pressure_callback(self._entry if is_wanted else abi.PressureCallback())

    def add_cache(self, method: Callback) -> None:
        """It is asked before the application, for as long as its object lives."""
        self._caches = [*(each for each in self._caches if each()), weakref.WeakMethod(method)]
        self.set(self._callback)

    def remove_cache(self, method: Callback) -> None:
        self._caches = [each for each in self._caches if each() not in (None, method)]
        self.set(self._callback)

    def _detach(self) -> None:
        """Native threads may allocate after the interpreter has gone."""
        if self._callback is not None or self._caches:
            self._caches = []
            try:
                self.set(None)
            except RuntimeError:  # In a forked child, which cannot allocate.
                return

    def _relieve(self, size: int, device: int) -> int:
        answer = 0
        with callbacks.contained("The pressure callback"):
            freed = 0
            for callback in (*(each() for each in self._caches), self._callback):
                if callback is not None and freed <= 0:
                    freed = int(callback(size, device) or 0)
            events.record("pressure", f"{in_words(size)} wanted on GPU {device}", size=size, device=device, freed=freed)
            answer = int(freed > 0)
        return answer
