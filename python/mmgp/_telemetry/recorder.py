"""Keeps the allocation ledger of VRAM or of RAM, the peaks of finished phases, and the latest failures."""

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping

from mmgp._analysis.moments import Failure, Moment, Origin, Situation, compress
from mmgp._analysis.report import Findings
from mmgp._telemetry.cards import Cards
from mmgp._telemetry.describer import Describer
from mmgp._telemetry.event_format import clean
from mmgp._telemetry.names import NAMES
from mmgp._torch import callbacks
from mmgp.native.ledger import Ledger
from mmgp.native.ledger_abi import When
from mmgp.native.vmm_alloc import Core, Library
from mmgp.sizes import MIB, bytes_of

DEFAULT_MIN_BYTES = 2 * MIB
FIRST_PHASE = "start"
STARTED = time.perf_counter()
_MOST_PHASES = 64
_MOST_PHASE_NAMES = 10_000
_MOST_FAILURES = 4
_MOST_LISTED = 1000
_SECONDS_A_CARD_IS_KNOWN = 0.2


def now() -> float:
    """Returns the seconds since mmgp was imported, which is the clock of every report and sample."""
    return round(time.perf_counter() - STARTED, 4)


class Recorder:
    """Records who holds one kind of memory. It does nothing until `open` or `watch` gives it a ledger."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.ledger: Ledger | None = None
        self.describer: Describer | None = None
        self.core: Core | None = None
        self.cards = Cards()
        self.has_pager = self.spills = False
        # For each GPU, the census puts its part of a `Situation` here.
        self.training: dict[int, Mapping[str, int]] = {}
        self.is_simulated = False
        self.is_debugging = False
        self.has_agent = False
        self.failures: deque[Failure] = deque(maxlen=_MOST_FAILURES)
        self.on_failure: Callable[[Failure], None] | None = None
        self.phase = FIRST_PHASE
        # A dashboard sets this to record every allocation, whatever size the program has asked for.
        self.records_all = False
        self._requested_min_bytes = DEFAULT_MIN_BYTES
        self._peaks: dict[tuple[str, int], Moment] = {}
        self._at_stop: Findings | None = None
        self._phase_names = {0: FIRST_PHASE}  # The keys are the ledger's numbers.
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """Drops the VRAM ledger, which another thread may have had locked.

        The RAM allocator's is safe across a fork.
        """
        self._lock = threading.RLock()
        if self.core is not None:
            self.ledger = self.describer = self.core = None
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
            self.describer, self._phase_names = Describer(ledger), {0: self.phase}
            self.ledger, NAMES.forget_modules = ledger, ledger.forget_modules
        return self.ledger

    def watch(self, core: Core, is_simulated: bool = False) -> None:
        if self.core is not core:
            core.telemetry.set_ledger(self.open(core.library).handle)
            self.cards, self.is_simulated, self.core = Cards(core, is_simulated), is_simulated, core

    def start(self, min_mb: float) -> None:
        """Turns the debug mode on. A second call changes only the smallest size that reports list."""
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
                self._number_phase(self.ledger)

    def begin_phase(self, name: str) -> None:
        """Begins a phase. If a name is used again, the higher of its peaks is kept."""
        with self._lock:
            self._peaks, self.phase = self.peaks(), clean(name)
            if len(self._peaks) > _MOST_PHASES:
                del self._peaks[min(self._peaks, key=lambda key: self._peaks[key].total)]
            if self.ledger is not None:
                self._number_phase(self.ledger)

    def note_failure(self, device: int, requested: int) -> Failure | None:
        if self.ledger is None:
            return None
        origin = self.ledger.origin_of_caller(requested)
        failure = Failure(
            device, self.moment(device, When.NOW), requested, origin, self._situation(device, has_failed=True)
        )
        self.failures.append(failure)
        if (tell := self.on_failure) is not None:
            tell(failure)
        return failure

    def devices(self) -> list[int]:
        return self.ledger.devices() if self.ledger else []

    def moment(self, device: int, when: When) -> Moment:
        assert self.ledger is not None
        asked = now()
        total, seconds_ago, phase, most_saved, groups = self.ledger.read(device, when, self._min_bytes)
        t = round(asked - seconds_ago, 4)
        return Moment(t, t, total, self._phase_names.get(phase, ""), compress(groups), most_saved)

    def peaks(self) -> dict[tuple[str, int], Moment]:
        """Returns the peaks by phase and device."""
        with self._lock:
            peaks = dict(self._peaks)
            for device in self.devices():
                moment, earlier = self.moment(device, When.PEAK_OF_PHASE), peaks.get((self.phase, device))
                if moment.total > (earlier.total if earlier else 0):
                    peaks[self.phase, device] = moment
            return peaks

    def findings(self, as_at_stop: bool = True, most: int | None = None) -> Findings:
        """With `most`, only that many of the busiest origins have their totals."""
        with self._lock:
            if as_at_stop and self._at_stop is not None:
                return self._at_stop
            ledger, devices = self.ledger, self.devices()
            if ledger is None:
                return Findings(self._min_bytes, [], [], [], {})
            return Findings(
                self._min_bytes,
                [(device, moment) for (_, device), moment in self.peaks().items()],
                list(self.failures),
                [(device, self.moment(device, When.NOW)) for device in devices],
                {device: self._situation(device, has_failed=False) for device in devices},
                [(at, each) for at in devices for each in ledger.largest(at, self._min_bytes, _MOST_LISTED)],
                {
                    origin: {"allocations": count, "bytes": nbytes, "freed": freed}
                    | {"mean_lifetime_s": lifetimes / freed if freed else None}
                    for origin, count, nbytes, freed, lifetimes in sorted(
                        ledger.totals(), key=lambda each: -each.bytes
                    )[:most]
                },
            )

    def describe(self, origins: Collection[int]) -> dict[int, Origin]:
        return self.describer.describe(origins) if self.describer else {}

    def _situation(self, device: int, has_failed: bool) -> Situation:
        if self.core is None:
            return Situation()
        stranded = self.core.stats.counters(device).stranded_bytes.all.current if has_failed else 0
        card = self.cards.get(device, _SECONDS_A_CARD_IS_KNOWN)
        return Situation(*card, stranded, self.spills, **self.training.get(device, {}))

    def _number_phase(self, ledger: Ledger) -> None:
        self._phase_names[number := ledger.begin_phase()] = self.phase
        self._phase_names.pop(number - _MOST_PHASE_NAMES, None)

    @property
    def _min_bytes(self) -> int:
        return 0 if self.records_all else self._requested_min_bytes

    def _set_min_bytes(self, nbytes: int) -> None:
        self._requested_min_bytes = nbytes
        if self.ledger is not None:
            self.ledger.set_min_bytes(self._min_bytes)


VRAM, RAM = Recorder("vram"), Recorder("ram")


def begin_phase(name: str) -> None:
    for recorder in (VRAM, RAM):
        recorder.begin_phase(name)
