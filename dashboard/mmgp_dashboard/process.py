"""All that is known of one process, also after its end."""

import asyncio
import contextlib
import itertools
from collections import deque
from typing import Any

from mmgp import protocol
from mmgp.protocol.history import History
from mmgp_dashboard import models

_DETAIL = 2000
_EVENTS_KEPT = 20_000
_EVENTS_ON_A_CHART = 300
_LONGEST_BACKLOG = 64 << 10


class Process:
    def __init__(self, name: str) -> None:
        self.id = name
        self.state: models.State = "gone"
        self.problem = ""
        self.hello: models.Hello | None = None
        self.status = models.Status()
        self.history = History(_DETAIL)
        self.views: list[models.View] = []
        self.maps: list[models.PageMap] = []
        self.failure: models.View | None = None
        self.reports: dict[str, dict[str, Any]] = {}
        self.writer: asyncio.StreamWriter | None = None
        self.event_count = 0
        self._events: deque[models.Event] = deque(maxlen=_EVENTS_KEPT)
        self._skipped = 0
        # After a reconnection the agent repeats its events, so those up to this time are skipped.
        self._received_until = -1.0
        self._waiting: dict[str, asyncio.Event] = {}

    def receive(self, line: bytes) -> None:
        """Applies one message from the agent. Raises ValueError if it is malformed."""
        message = models.MESSAGE.validate_json(line)
        answered: str = message.type
        match message:
            case models.Hello():
                self.hello = message
                if message.protocol != protocol.VERSION:
                    raise ValueError(f"it speaks protocol {message.protocol}, and this dashboard {protocol.VERSION}")
                self._received_until = self._events[-1].time_s if self._events else -1.0
            case models.Status():
                self.status = message
            case models.Samples():
                if not all("t" in sample for sample in message.samples):
                    raise ValueError("a sample has no time")
                for sample in message.samples:
                    self.history.add(sample)
            case models.Events():
                fresh = [event for event in message.events if event.time_s > self._received_until]
                self._events += fresh
                self.event_count += len(fresh)
                self._skipped += message.skipped
            case models.Holders():
                self.views = message.views
            case models.Pages():
                self.maps = message.maps
            case models.Failure():
                self.failure = message.view
            case models.Report():
                answered = f"{'ram' if message.report.get('kind') == 'ram' else 'vram'} report"
                self.reports[answered.split()[0]] = message.report
            case models.Bye():
                self.state = "finished"
            case models.Error():
                self.problem = message.text
        if waiting := self._waiting.pop(answered, None):
            waiting.set()

    def send(self, request: protocol.Message) -> bool:
        """Sends a request to the agent. Returns False if the process has ended or is not reading."""
        writer = self.writer
        if writer is None or writer.is_closing() or writer.transport.get_write_buffer_size() > _LONGEST_BACKLOG:
            return False
        writer.write(protocol.encode(request))
        return True

    async def ask(self, request: protocol.Message, answer: str, seconds: float) -> bool:
        waiting = self._waiting.setdefault(answer, asyncio.Event())
        if self.send(request):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(waiting.wait(), seconds)
        return waiting.is_set()

    def summary(self) -> models.Summary:
        hello = self.hello or models.Hello(type="hello", protocol=0, pid=0, command=self.id, rank=None, started=0)
        return models.Summary(
            id=self.id,
            state=self.state,
            problem=self.problem,
            events_skipped=self._skipped,
            failed_at=self.failure.time_s if self.failure else None,
            latest=self.history.samples[-1] if self.history.samples else {},
            **hello.model_dump(include={"pid", "command", "rank", "started"}),
            **self.status.model_dump(include={"allocator", "debugging", "phase"}),
        )

    def events_after(self, count: int, most: int) -> list[models.Event]:
        return list(itertools.islice(reversed(self._events), min(max(self.event_count - count, 0), most)))[::-1]

    def series(self, start: float, end: float, points: int) -> models.Series:
        """Returns the samples and events in a span of time. It may run in another thread.

        If there are too many events, it returns an evenly spaced subset and all failures.
        """
        events = [event for event in self._events.copy() if start <= event.time_s <= end]
        stride = len(events) // _EVENTS_ON_A_CHART + 1
        failures = [event for index, event in enumerate(events) if event.kind == "oom" and index % stride]
        chosen = events[::stride] + failures[-_EVENTS_ON_A_CHART:]
        return models.Series(samples=self.history.between(start, end, points), events=chosen)
