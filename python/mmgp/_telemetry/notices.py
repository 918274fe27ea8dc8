"""Turns what the core reports into events, failures, and one warning when spilling begins."""

import atexit
import contextlib
import itertools
from collections.abc import Callable

from mmgp._analysis import largest
from mmgp._telemetry import events
from mmgp._telemetry.census import CENSUS
from mmgp._telemetry.listeners import OOM_LISTENERS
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
        self._sites_told = 0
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
            elif notice == abi.Notice.OUT_OF_MEMORY:
                self._note_failure(device, size)
            elif notice == abi.Notice.FIXED:
                self._note_sites()
            elif notice == abi.Notice.PAGED_OUT:
                self._note_paging(device)
            else:
                events.record("vram spill", f"{in_words(size)} more of RAM for GPU {device}", size=size, device=device)
                self._warn_once(device, "spill tensors to RAM, where they are much slower")

    def _note_failure(self, device: int, size: int) -> None:
        for listener in OOM_LISTENERS:
            listener(device, size)
        events.record("oom", f"{in_words(size)} could not be had on GPU {device}", size=size, device=device)
        if VRAM.core is self._core:
            CENSUS.take_if_affordable()
            if failure := VRAM.note_failure(device, size):
                self._core.telemetry.explain_failure(largest.sentence(failure.moment, VRAM.describe(failure.origins())))

    def _note_paging(self, device: int) -> None:
        stats = self._core.paging.stats(device)
        events.record(
            "paging",
            f"GPU {device} has {in_words(stats.paged_out.current)} paged out, in {in_words(stats.twins)} of RAM",
            device=device,
            size=stats.twins,
            paged_out=stats.paged_out.current,
            moved_out=stats.moved_out,
            moved_in=stats.moved_in,
            seconds_waited=stats.seconds_waited,
        )
        self._warn_once(device, "spill: it pages idle tensors out to RAM, which may slow the job down")

    def _note_sites(self) -> None:
        sites = self._core.paging.sites()
        told, self._sites_told = self._sites_told, len(sites)
        for site in sites[told:]:
            text = f"A tensor cannot be paged, because {site.reason}" + (f", at {site.line}" if site.line else "")
            events.record("fixed", text, device=site.device, size=site.nbytes, reason=site.reason, line=site.line)

    def _warn_once(self, device: int, what: str) -> None:
        if next(self._spills) == 0:
            callbacks.warn(
                f"GPU {device} is full, so mmgp has begun to {what}. "
                "If the peak passes, mmgp.unspill() brings them back."
            )
