"""Keeps the allocation ledger of VRAM or of RAM, the peaks of finished phases, and the latest failures."""

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mmgp._telemetry.event_format import clean
from mmgp._telemetry.names import NAMES
from mmgp._torch import callbacks
from mmgp.native.ledger import Group, Ledger, Moment, Origin, Totals
from mmgp.native.vmm_alloc import Core, Library
from mmgp.sizes import MIB, bytes_of

DEFAULT_MIN_BYTES = 2 * MIB
FIRST_PHASE = "start"
_SPECIAL_ORIGINS = {0: "the table of origins was full", 1: "made before mmgp.install()"}
_MOST_PHASES = 64
_MOST_FAILURES = 4
_MOST_LISTED = 1000
_MOST_DESCRIBED = 20_000


@dataclass(frozen=True)
class Failure:
    requested: int
    phase: str
    moment: Moment


@dataclass(frozen=True)
class Findings:
    min_bytes: int
    phases: Sequence[tuple[str, Moment]]
    failures: Sequence[Failure]
    live: Sequence[Moment]
    largest: Sequence[tuple[int, Group]]  # Each group is paired with its device.
    totals: Sequence[Totals]


class Recorder:
    """Records who holds one kind of memory. It does nothing until `open` or `watch` gives it a ledger."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.ledger: Ledger | None = None
        self.core: Core | None = None
        self.is_simulated = False
        self.is_debugging = False
        self.has_agent = False
        self.failures: deque[Failure] = deque(maxlen=_MOST_FAILURES)
        self.on_failure: Callable[[], None] | None = None
        self.phase = FIRST_PHASE
        # A dashboard sets this to record every allocation, whatever size the program has asked for.
        self.records_all = False
        self._requested_min_bytes = DEFAULT_MIN_BYTES
        self._peaks: dict[tuple[str, int], Moment] = {}
        self._at_stop: Findings | None = None
        self._described: dict[int, dict[str, Any]] = {}
        # These descriptions are valid until the next search for models.
        self._unnamed: dict[int, tuple[Origin, dict[str, Any]]] = {}
        self._names_version = self._searches = 0
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """Drops the VRAM ledger, which another thread may have had locked.

        The RAM allocator's is safe across a fork.
        """
        self._lock = threading.RLock()
        if self.core is not None:
            self.ledger = self.core = None
            self._described, self._unnamed = {}, {}
            self.reset()

    @property
    def has_readers(self) -> bool:
        """Whether the debug mode or the agent is running, so that an allocator installed now should be watched."""
        return self.is_debugging or self.has_agent

    def open(self, library: Library) -> Ledger:
        if self.ledger is None:
            ledger = Ledger(library)
            ledger.set_min_bytes(self._min_bytes)
            if not ledger.read_stacks(getattr(sys.modules.get("torch.nn"), "Module", None)):
                callbacks.warn(
                    "mmgp cannot read the stacks of this build of Python, so allocations have only their tags."
                )
            atexit.register(ledger.stop_reading_stacks)
            self.ledger, NAMES.forget_modules = ledger, ledger.forget_modules
        return self.ledger

    def watch(self, core: Core, is_simulated: bool = False) -> None:
        if self.core is not core:
            core.telemetry.set_ledger(self.open(core.library).handle)
            self.core, self.is_simulated = core, is_simulated

    def start(self, min_mb: float) -> None:
        """Turns the debug mode on. A second call changes only the smallest size that is recorded."""
        min_bytes = bytes_of("min_mb", min_mb, MIB)
        with self._lock:
            self._set_min_bytes(min_bytes)
            if not self.is_debugging:
                self.reset()
            self.is_debugging = True

    def stop(self) -> None:
        with self._lock:
            if self.is_debugging:
                self._at_stop, self.is_debugging = self.findings(), False
                self._set_min_bytes(DEFAULT_MIN_BYTES)

    def set_records_all(self, is_wanted: bool) -> None:
        with self._lock:
            self.records_all = is_wanted
            self._set_min_bytes(self._requested_min_bytes)

    def reset(self) -> None:
        """Forgets the peaks, failures and totals. Live allocations stay known."""
        with self._lock:
            self._peaks, self._at_stop = {}, None
            self.failures.clear()
            if self.ledger is not None:
                self.ledger.reset_totals()
                self.ledger.begin_phase()

    def begin_phase(self, name: str) -> None:
        """Begins a phase. If a name is used again, the higher of its peaks is kept."""
        with self._lock:
            if self.ledger is not None:
                self._peaks = self.peaks()
                if len(self._peaks) > _MOST_PHASES:
                    del self._peaks[min(self._peaks, key=lambda key: self._peaks[key].total)]
                self.ledger.begin_phase()
            self.phase = clean(name)

    def note_failure(self, device: int, requested: int) -> None:
        if self.ledger is not None:
            self.failures.append(Failure(requested, self.phase, self.ledger.moment(device, False, self._min_bytes)))
            if (tell := self.on_failure) is not None:
                tell()

    @property
    def latest_failure(self) -> Failure | None:
        # The copy is needed because another thread may add a failure or reset them.
        return next(reversed(self.failures.copy()), None)

    def peaks(self) -> dict[tuple[str, int], Moment]:
        """Returns the peaks by phase and device."""
        with self._lock:
            peaks = dict(self._peaks)
            for moment in self._moments(at_peak=True):
                earlier = peaks.get((self.phase, moment.device))
                if moment.total > (earlier.total if earlier else 0):
                    peaks[self.phase, moment.device] = moment
            return peaks

    def live(self) -> list[Moment]:
        return self._moments(at_peak=False)

    def findings(self, as_at_stop: bool = True) -> Findings:
        with self._lock:
            if as_at_stop and self._at_stop is not None:
                return self._at_stop
            ledger, live = self.ledger, self.live()
            devices = [moment.device for moment in live]
            return Findings(
                self._min_bytes,
                [(name, moment) for (name, _), moment in self.peaks().items()],
                list(self.failures),
                live,
                [(at, each) for at in devices for each in ledger.largest(at, self._min_bytes, _MOST_LISTED)]
                if ledger
                else [],
                ledger.totals() if ledger else [],
            )

    def describe(self, origins: Iterable[int], patience: float = 0) -> dict[int, dict[str, Any]]:
        """Describes these origins. For up to `patience` seconds, an unnamed model may be shown by its class alone."""
        if self.ledger is None:
            return {}
        if self._names_version != NAMES.version or len(self._described) + len(self._unnamed) > _MOST_DESCRIBED:
            self._names_version, self._described, self._unnamed = NAMES.version, {}, {}
        if self._searches != NAMES.searches:
            self._searches, self._unnamed = NAMES.searches, {}
        described, unnamed, wanted = self._described, self._unnamed, list(origins)
        fresh = {n: unnamed[n][0] if n in unnamed else self.ledger.origin(n) for n in wanted if n not in described}
        if NAMES.discover(fresh.values(), patience):
            described.update({number: NAMES.describe(origin) for number, origin in fresh.items()})
        else:
            unnamed.update({n: (origin, NAMES.describe(origin)) for n, origin in fresh.items() if n not in unnamed})
            described = described | {number: unnamed[number][1] for number in fresh}
        for number in _SPECIAL_ORIGINS.keys() & fresh:
            described[number]["line"] = _SPECIAL_ORIGINS[number]
        return {number: described[number] for number in wanted}

    def _moments(self, at_peak: bool) -> list[Moment]:
        ledger = self.ledger
        return [ledger.moment(device, at_peak, self._min_bytes) for device in ledger.devices()] if ledger else []

    @property
    def _min_bytes(self) -> int:
        return 0 if self.records_all else self._requested_min_bytes

    def _set_min_bytes(self, nbytes: int) -> None:
        self._requested_min_bytes = nbytes
        if self.ledger is not None:
            self.ledger.set_min_bytes(self._min_bytes)


VRAM, RAM = Recorder("vram"), Recorder("ram")
STARTED = time.perf_counter()


def begin_phase(name: str) -> None:
    for recorder in (VRAM, RAM):
        recorder.begin_phase(name)
