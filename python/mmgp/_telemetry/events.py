"""The event log that every layer writes to. It keeps the latest events, and only between `start` and `stop`."""

import itertools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mmgp._telemetry import holdings
from mmgp._telemetry.event_format import as_json, timeline_json
from mmgp._telemetry.holdings import owner_files, pinned_by_owner, pooled_by_owner, registrations, releases, sources
from mmgp._telemetry.resident import private_and_resident

__all__ = [
    "CAPACITY",
    "Event",
    "add_feed",
    "as_json",
    "cursor",
    "dropped",
    "events",
    "owner_files",
    "pinned_by_owner",
    "pooled_by_owner",
    "process_ram",
    "record",
    "registrations",
    "releases",
    "since",
    "sources",
    "start",
    "stop",
    "timeline_json",
]

CAPACITY = 100_000

Event = dict[str, Any]
Feed = Callable[[], Iterable[Event]]


class _Log(Sequence[Event]):
    """A sequence of copies of the events, oldest first."""

    def __init__(self) -> None:
        self._users = 0
        self._recorded = 0
        self._entries: deque[Event] = deque(maxlen=CAPACITY)
        self._feeds: list[Feed] = [holdings.take_batches]
        self._on_next: list[Callable[[], object]] = []
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()  # A finalizer that records can run in the middle of any of these methods.

    def _count_user(self, change: int) -> None:
        with self._lock:
            self._catch_up()
            self._users = max(self._users + change, 0)

    def _append(self, event: Event) -> None:
        with self._lock:
            self._catch_up()
            event["t"] = time.perf_counter()
            self._keep(event)
            waiting, self._on_next = self._on_next, []
        for tell in waiting:
            tell()

    def _catch_up(self) -> None:
        with self._lock:
            late = [event for feed in tuple(self._feeds) for event in self._read(feed)]
            memory = {**process_ram(), **_vram()} if late and self._users else {}
            for event in sorted(late, key=lambda each: each["t"]) if self._users else ():
                earliest = self._entries[-1]["t"] if self._entries else 0.0
                self._keep({**event, "t": max(event["t"], earliest), **memory})

    def _read(self, feed: Feed) -> list[Event]:
        try:
            return [{**event, "t": float(event["t"])} for event in feed()]
        except Exception as error:
            self._feeds.remove(feed)
            return [{"t": time.perf_counter(), "kind": "mark", "text": f"A feed has failed, and is off: {error!r}"}]

    def _keep(self, event: Event) -> None:
        self._entries.append(event)
        self._recorded += 1

    def _since(self, cursor: int, most: int = CAPACITY) -> tuple[list[Event], int]:
        with self._lock:
            self._catch_up()
            waiting = min(max(self._recorded - cursor, 0), len(self._entries))
            later = max(waiting - most, 0)
            end = self._recorded - later
            chosen = list(itertools.islice(reversed(self._entries), later, waiting))
        return [dict(event) for event in reversed(chosen)], end

    def __len__(self) -> int:
        self._catch_up()
        return len(self._entries)

    def __iter__(self) -> Iterator[Event]:
        return iter(self._since(0)[0])

    def __getitem__(self, index: Any) -> Any:
        self._catch_up()
        return list(self)[index] if isinstance(index, slice) else dict(self._entries[index])


events = _Log()


def start() -> None:
    """Starts recording. Calls nest, so recording goes on until each has been matched by a `stop`."""
    events._count_user(1)


def stop() -> None:
    events._count_user(-1)


def record(kind: str, text: str, **values: object) -> None:
    """Notes an event, with the time and the process's memory. It costs nothing while stopped."""
    if events._users:
        events._append({"t": 0.0, "kind": kind, "text": text, **process_ram(), **_vram(), **values})


def add_feed(feed: Feed) -> None:
    """Adds a source of events that cannot call Python as they happen. `feed()` returns those since its last call.

    Each has its `t`, `kind` and `text`, and gets the memory figures of the moment at which it is fetched.
    """
    events._feeds.append(feed)


def call_at_next(function: Callable[[], object]) -> None:
    """Has `record` call the function once, at the next event. It replaces one that is waiting."""
    with events._lock:
        events._on_next = [function]


def some_since(cursor: int, most: int) -> tuple[list[Event], int]:
    """Works like `since`, but returns only the first `most` of the events."""
    return events._since(cursor, most)


def since(cursor: int = 0) -> tuple[list[Event], int]:
    """Returns the events after `cursor` that are still kept, and the cursor for the next call. Start with 0."""
    return events._since(cursor)


def cursor() -> int:
    """Returns the cursor that `since` would return now."""
    events._catch_up()
    return events._recorded


def dropped() -> int:
    """Returns how many old events were discarded to make room for new ones."""
    return max(cursor() - CAPACITY, 0)


def process_ram() -> dict[str, int]:
    private, resident = private_and_resident()
    return {"ram_private": private, "ram_resident": resident}


def _vram() -> dict[str, int]:
    try:
        cuda = sys.modules["torch"].cuda
        if not cuda.is_initialized():
            return {}
        stats = cuda.memory_stats_as_nested_dict()
        for device in range(cuda.device_count()):  # A thread that only reads the log has not chosen a GPU.
            if not stats["reserved_bytes"]["all"]["peak"]:
                stats = cuda.memory_stats_as_nested_dict(device)
        return {f"vram_{name}": stats[f"{name}_bytes"]["all"]["current"] for name in ("allocated", "reserved")}
    except Exception:  # torch may be missing or half imported, or its allocator may have no statistics.
        return {}
