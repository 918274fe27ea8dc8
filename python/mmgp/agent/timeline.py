"""Keeps the process's samples, moments and failures, whether or not a dashboard is there to see them."""

import threading
from collections import deque
from typing import NamedTuple

from mmgp._analysis.archive import Archive
from mmgp._analysis.moments import Failure, Moment
from mmgp._telemetry import recorder
from mmgp._telemetry.census import CENSUS
from mmgp._telemetry.recorder import RAM, VRAM, Recorder
from mmgp.agent.sampler import Sampler
from mmgp.native.ledger_abi import Activity, When
from mmgp.protocol.history import History, Sample
from mmgp.sizes import MIB

_DETAIL = 200
_BYTES_FOR_A_DEVICE, _BYTES_IN_ALL = 8 * MIB, 24 * MIB
_MOST_FAILURES = 16


class Update(NamedTuple):
    """Samples, with the moments that were taken up to the last of them. Each moment is paired with its device."""

    samples: list[Sample]
    moments: list[tuple[str, Moment]]
    failures: list[Failure]


class Timeline:
    """The agent's thread advances it, and so does a thread that has run out of memory."""

    def __init__(self) -> None:
        self.history = History(_DETAIL)
        self.sampler = Sampler()
        self.failures: deque[Failure] = deque(maxlen=_MOST_FAILURES)
        self._archives: dict[str, Archive] = {}
        self._seen: dict[str, tuple[int, int, int, str]] = {}
        self._failed_devices: set[int] = set()  # A GPU on which the first request has failed is in no ledger.
        self._unread: list[Update] = []
        self._unread_failures: deque[Failure] = deque(maxlen=_MOST_FAILURES)
        self._lock = threading.RLock()

    def advance(self, failure: Failure | None = None) -> Update:
        """Takes a sample. For each device that has changed, it takes the peak since the last one, and the present."""
        with self._lock:
            gpus = self._take_activities(
                VRAM, {*VRAM.devices(), *self._failed_devices, *([failure.device] if failure else [])}
            )
            cpu = self._take_activities(RAM, set(RAM.devices()))
            moments = [
                (name, moment)
                for source, activities in ((VRAM, gpus), (RAM, cpu))
                for device, activity in activities.items()
                for name in [f"gpu{device}" if source is VRAM else "ram"]
                for moment in self._take_moments(source, device, name, activity)
            ]
            figures = self.sampler.sample(gpus, cpu.get(0))
            self.history.add(sample := {"t": recorder.now(), **figures})
            for name, moment in moments:
                self._archives.setdefault(name, Archive(_BYTES_FOR_A_DEVICE)).add(moment)
            for archive in self._archives.values():
                archive.extend(sample["t"])
                archive.shrink_to(_BYTES_IN_ALL // len(self._archives))
            return self._publish([sample], moments, failure)

    def add_failure(self, failure: Failure) -> Update:
        """Works like `advance`, but takes no sample."""
        with self._lock:
            return self._publish([], [], failure)

    def take_unread(self) -> list[Update]:
        with self._lock:
            unread, failures, self._unread = self._unread, list(self._unread_failures), []
            self._unread_failures.clear()
            return unread + [Update([], [], failures)] * bool(failures)

    def whole(self, is_brief: bool = False) -> Update:
        """Returns all that is kept. If it `is_brief`, each device has only its highest and its latest moment."""
        with self._lock:
            moments = [
                (name, moment)
                for name, archive in self._archives.items()
                for moment in ({archive.highest(0, float("inf")), archive.moments[-1]} if is_brief else archive.moments)
                if moment is not None
            ]
            return Update(list(self.history.samples), moments, list(self.failures))

    def _publish(self, samples: list[Sample], moments: list[tuple[str, Moment]], failure: Failure | None) -> Update:
        if failure is not None:
            self.failures.append(failure)
            self._failed_devices.add(failure.device)
            self._unread_failures.append(failure)
        if samples:
            self._unread.append(Update(samples, moments, []))
        return Update(samples, moments, [failure] if failure else [])

    def _take_activities(self, source: Recorder, devices: set[int]) -> dict[int, Activity]:
        ledger = source.ledger
        return {device: ledger.take_activity(device) for device in sorted(devices)} if ledger else {}

    def _take_moments(self, source: Recorder, device: int, name: str, activity: Activity) -> list[Moment]:
        state, before = (CENSUS.version, activity.changes, activity.allocated, source.phase), self._seen.get(name)
        if state == before and activity.peak_allocated <= activity.allocated:
            return []
        self._seen[name] = state
        # A census may have told more of the highest moment than was known when it was taken.
        highest = [source.moment(device, When.HIGHEST)] if before and before[0] != state[0] else []
        peak, present = source.moment(device, When.PEAK_OF_WINDOW), source.moment(device, When.NOW)
        stands_out = peak.total > max(present.total, before[2] if before else 0)
        return [*highest, *[peak] * stands_out, present]
