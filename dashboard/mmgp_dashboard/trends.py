"""What has changed over a span of time: the leaks, and the traffic on the bus."""

import threading
import time
import weakref
from dataclasses import dataclass, field

from mmgp._analysis.leaks import LeakFinder
from mmgp_dashboard import models, views
from mmgp_dashboard.process import Process

_SECONDS_AN_ANSWER_HOLDS = 3
_IDLE_PER_SEARCH = 20
_MOST_LEAKS = 20


@dataclass
class _Search:
    finder: LeakFinder = field(default_factory=LeakFinder)
    names_version: int = 0
    end: float = 0
    holds_for: float = 0
    answer: models.Leaks | None = None


_searches: weakref.WeakKeyDictionary[Process, dict[str, _Search]] = weakref.WeakKeyDictionary()
_searching = threading.Lock()


def leaks(process: Process, device: str, end: float) -> models.Leaks:
    """Returns the leaks up to `end`. It may run in another thread."""
    with _searching:
        search = _searches.setdefault(process, {}).setdefault(device, _Search())
        if search.names_version != process.holdings.names_version:
            search.finder, search.names_version = LeakFinder(), process.holdings.names_version
        if search.answer is None or not 0 <= end - search.end < search.holds_for:
            start = time.perf_counter()
            search.answer, search.end = _find(process, device, end, search.finder), end
            search.holds_for = max(_SECONDS_AN_ANSWER_HOLDS, (time.perf_counter() - start) * _IDLE_PER_SEARCH)
        return search.answer


def _find(process: Process, device: str, end: float, finder: LeakFinder) -> models.Leaks:
    archive, origins = process.holdings.archives.get(device), process.holdings.origins_on(device)
    found = [models.Leak(**each) for each in finder.find(archive.moments, origins, end)] if archive else []
    until_full = _seconds_until_full(process, device, end, found) if found else None
    return models.Leaks(leaks=found[:_MOST_LEAKS], seconds_until_full=until_full)


def _seconds_until_full(process: Process, device: str, end: float, found: list[models.Leak]) -> float | None:
    """A job runs out of memory at its peak, so the time is that until its recent peak reaches the capacity."""
    capacity = views.situation_at(process, device, end).capacity
    peak = views.peak_in(process, device, end - min(each.seconds for each in found) / 4, end)
    if peak is None or not capacity:
        return None
    return max(capacity - peak.total, 0) / sum(each.bytes_a_second for each in found)


def traffic(process: Process, gpu: str, start: float, end: float) -> models.Traffic | None:
    """Returns None for a job that neither pages nor offloads."""
    last = process.history.at(end)
    if f"{gpu}.moved_in" not in last and f"{gpu}.uploaded" not in last:
        return None
    first = process.history.at(min(start, last["t"] - 1e-6)) or {"t": 0}

    def rise(*names: str) -> int:
        return round(sum(last.get(f"{gpu}.{name}", 0) - first.get(f"{gpu}.{name}", 0) for name in names))

    return models.Traffic(
        seconds=last["t"] - first["t"],
        to_gpu=rise("moved_in", "uploaded"),
        to_ram=rise("moved_out"),
        waited_s=rise("waited_us", "upload_waited_us") / 1e6,
        bus_rate=process.status.bus_rates.get(gpu) or None,
    )
