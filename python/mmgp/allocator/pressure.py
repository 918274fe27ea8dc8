"""Carries the core's call for room to the application's function."""

import atexit
from collections.abc import Callable

from mmgp.allocator import callbacks, events
from mmgp.native import abi
from mmgp.native.vmm_alloc import Core
from mmgp.sizes import in_words

Callback = Callable[[int, int], int | None]


class Pressure:
    def __init__(self) -> None:
        self._callback: Callback | None = None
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
            self._core.set_pressure_callback(abi.PressureCallback() if callback is None else self._entry)

    def _detach(self) -> None:
        """Native threads may allocate after the interpreter has gone."""
        if self._callback is not None:
            try:
                self.set(None)
            except RuntimeError:  # In a forked child, which cannot allocate.
                return

    def _relieve(self, size: int, device: int) -> int:
        answer = 0
        with callbacks.contained("The pressure callback"):
            callback = self._callback
            freed = int(callback(size, device) or 0) if callback is not None else 0
            events.record("pressure", f"{in_words(size)} wanted on GPU {device}", size=size, device=device, freed=freed)
            answer = int(freed > 0)
        return answer
