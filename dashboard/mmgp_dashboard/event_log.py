"""One process's events."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mmgp_dashboard import models

_KEPT = 100_000
_ON_A_CHART = 300


class _Entry(NamedTuple):
    """An event is kept as JSON, which takes a fraction of the memory."""

    time_s: float
    is_failure: bool
    searched: str
    json: str


class EventLog:
    """Its readers may run in other threads."""

    def __init__(self) -> None:
        self.count = 0
        self.skipped = 0
        self._entries: deque[_Entry] = deque(maxlen=_KEPT)
        self._repeats_until = -1.0

    @property
    def latest_time(self) -> float:
        return self._entries[-1].time_s if self._entries else -1.0

    def expect_repeats(self) -> None:
        """A new connection, or a post-mortem file, begins with events that are known already."""
        self._repeats_until = self.latest_time

    def add(self, events: Sequence[models.Event], skipped: int) -> None:
        fresh = [event for event in events if event.time_s > self._repeats_until]
        self._entries += (
            _Entry(each.time_s, each.kind == "oom", f"{each.kind} {each.text}".casefold(), each.model_dump_json())
            for each in fresh
        )
        self.count += len(fresh)
        self.skipped += skipped * (len(fresh) == len(events))

    def after(self, count: int, most: int) -> list[models.Event]:
        """Returns the latest of the events that came after the first `count`."""
        return _events(list(itertools.islice(reversed(self._entries), min(max(self.count - count, 0), most)))[::-1])

    def search(self, start: float, end: float, words: str, most: int) -> models.Matches:
        found = self._between(start, end)
        for word in words.casefold().split():
            found = [each for each in found if word in each.searched]
        unsearched = self.skipped + self.count - len(self._entries)
        return models.Matches(
            events=_events(found[len(found) - min(most, len(found)) :]), count=len(found), unsearched=unsearched
        )

    def for_a_chart(self, start: float, end: float) -> list[models.Event]:
        """If there are too many, it returns an evenly spaced subset, and the failures."""
        found = self._between(start, end)
        stride = len(found) // _ON_A_CHART + 1
        failures = [each for index, each in enumerate(found) if each.is_failure and index % stride]
        return _events(found[::stride] + failures[-_ON_A_CHART:])

    def _between(self, start: float, end: float) -> list[_Entry]:
        return [each for each in self._entries.copy() if start <= each.time_s <= end]


def _events(entries: Iterable[_Entry]) -> list[models.Event]:
    return [models.Event.model_validate_json(each.json) for each in entries]
