"""Turns what the core reports into events, and into one warning when spilling begins."""

import atexit
import contextlib
import itertools
from collections.abc import Callable

from mmgp._telemetry import events
from mmgp._telemetry.recorder import VRAM
from mmgp._torch import callbacks
from mmgp.native import abi
from mmgp.native.vmm_alloc import Core
from mmgp.sizes import in_words


class Notices:
    def __init__(self, core: Core, on_first_request: Callable[[], object] = lambda: None) -> None:
        self._core = core
        self._on_first_request = on_first_request
        self._spills = itertools.count()
        self._entry = abi.Listener(self._on_notice)
        callbacks.guard_entry(self._on_notice)
        core.telemetry.set_listener(self._entry)
        atexit.register(self._detach)

    def _detach(self) -> None:
        """Runs at exit, because native threads may allocate after the interpreter has gone."""
        with contextlib.suppress(RuntimeError):  # A forked child cannot allocate.
            self._core.telemetry.set_listener(None)

    def _on_notice(self, notice: int, device: int, size: int) -> None:
        with callbacks.contained("Recording an event"):
            if notice == abi.Notice.FIRST_REQUEST:
                self._on_first_request()
                return
            if notice == abi.Notice.OUT_OF_MEMORY:
                events.record("oom", f"{in_words(size)} could not be had on GPU {device}", size=size, device=device)
                VRAM.note_failure(device, size)
                return
            events.record("vram spill", f"{in_words(size)} more of RAM for GPU {device}", size=size, device=device)
            if next(self._spills) == 0:
                callbacks.warn(
                    f"GPU {device} is full, so mmgp has begun to spill tensors to RAM, where they are much slower. "
                    "If the peak passes, mmgp.unspill() brings them back."
                )
