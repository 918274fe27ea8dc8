"""All that is known of one process, also after its end."""

import asyncio
import contextlib
import time
from typing import Any

from mmgp import protocol
from mmgp._analysis.moments import Failure
from mmgp.protocol.history import History
from mmgp_dashboard import messages, models
from mmgp_dashboard.connection import Connection
from mmgp_dashboard.event_log import EventLog
from mmgp_dashboard.holdings import Holdings

_DETAIL = 2000
# These durations are in seconds.
_LONGEST_USUAL_SILENCE = 5  # An agent sends a sample at least every three.
_BETWEEN_MAPS = 2


class Process:
    def __init__(self, name: str) -> None:
        self.id = name
        self.state: models.State = "gone"
        self.problem = self.error = ""
        self.hello: messages.Hello | None = None
        self.status = messages.Status()
        self.history = History(_DETAIL)
        self.events = EventLog()
        self.holdings = Holdings()
        self.maps: list[models.PageMap] = []
        self.reports: dict[str, dict[str, Any]] = {}
        self.connection: Connection | None = None
        self.version = 0
        self._heard_at, self._map_asked_at = time.monotonic(), 0.0
        self._waiting: dict[str, asyncio.Event] = {}

    @property
    def latest(self) -> models.Sample:
        return self.history.samples[-1] if self.history.samples else {}

    @property
    def latest_time(self) -> float:
        """The time of the last thing that is known."""
        moments = [archive.moments[-1].t for archive in list(self.holdings.archives.values()) if archive.moments]
        moments += [failure.moment.t for failure in self.holdings.failures]
        return max(self.latest.get("t", 0), self.events.latest_time, *moments)

    def receive(self, line: bytes, is_stale: bool = False) -> None:
        """Applies one message from the agent. Raises ValueError if it is malformed.

        A stale message adds to the history, but does not replace what is known of the present.
        """
        message = messages.MESSAGE.validate_json(line)
        self.version, self._heard_at = self.version + 1, time.monotonic()
        if is_stale and isinstance(message, messages.Status | messages.Pages | messages.Origins | messages.Report):
            if isinstance(message, messages.Origins):
                known = self.holdings.origins_on(message.kind)
                self.holdings.add_origins(
                    message.model_copy(update={"origins": [row for row in message.origins if row[0] not in known]})
                )
            return
        self._apply(message)
        answered = f"{_kind_of(message)} report" if isinstance(message, messages.Report) else message.type
        if waiting := self._waiting.pop(answered, None):
            waiting.set()

    def _apply(self, message: messages.Message) -> None:
        match message:
            case messages.Hello():
                self.hello = message
                if not protocol.OLDEST_VERSION <= message.protocol <= protocol.VERSION:
                    raise ValueError(f"it speaks protocol {message.protocol}, and this dashboard {protocol.VERSION}")
                self.events.expect_repeats()
            case messages.Status():
                self.status = message
            case messages.Samples():
                self._add_samples(message.samples)
            case messages.Events():
                self.events.add(message.events, message.skipped)
            case messages.Origins():
                self.holdings.add_origins(message)
            case messages.Moments():
                for moment in message.moments:
                    self.holdings.add_moment(message.device, moment.checked())
            case messages.OutOfMemory():
                request = (message.requested, message.origin, message.situation)
                self.holdings.add_failure(Failure(message.device, message.moment.checked(), *request))
            case messages.Holders():
                for view in message.views:
                    self.holdings.add_view(view)
            case messages.Failure():
                self.holdings.add_view(message.view)
            case messages.Pages():
                self.maps = message.maps
            case messages.Report():
                self.reports[_kind_of(message)] = message.report
            case messages.Bye():
                self.state, self.error = "failed" if message.error else "finished", message.error
            case messages.Error():
                self.problem = message.text

    def _add_samples(self, samples: list[models.Sample]) -> None:
        if not all("t" in sample for sample in samples):
            raise ValueError("a sample has no time")
        for sample in samples:
            self.history.add(sample)
        if samples and self.hello and self.hello.protocol > 1:
            self.holdings.extend(samples[-1]["t"])

    def send(self, request: protocol.Message) -> bool:
        """Sends a request to the agent. Returns False if the process has ended or is not reading."""
        return self.connection is not None and self.connection.send(request)

    def refresh_map(self) -> None:
        """Asks for the map of the pages, but not often: each request takes the GIL from the job."""
        if time.monotonic() - self._map_asked_at >= _BETWEEN_MAPS:
            self._map_asked_at = time.monotonic()
            self.send({"type": "holders"})

    async def ask(self, request: protocol.Message, answer: str, seconds: float) -> bool:
        waiting = self._waiting.setdefault(answer, asyncio.Event())
        if self.send(request):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(waiting.wait(), seconds)
        return waiting.is_set()

    def summary(self) -> models.Summary:
        hello = self.hello or messages.Hello(type="hello", protocol=0, pid=0, command=self.id, rank=None, started=0)
        silence, failures = time.monotonic() - self._heard_at, self.holdings.failures
        return models.Summary(
            id=self.id,
            state=self.state,
            problem=self.problem,
            error=self.error,
            silent_s=round(silence) if self.state == "running" and silence > _LONGEST_USUAL_SILENCE else 0,
            events_skipped=self.events.skipped,
            failed_at=failures[-1].moment.t if failures else None,
            latest=self.latest,
            version=self.version,
            **hello.model_dump(include={"pid", "command", "rank", "started"}),
            **self.status.model_dump(include={"allocator", "debugging", "records_all", "phase"}),
        )

    def series(self, start: float, end: float, points: int) -> models.Series:
        """Returns the samples and events in a span of time. It may run in another thread."""
        return models.Series(
            samples=self.history.between(start, end, points), events=self.events.for_a_chart(start, end)
        )


def _kind_of(message: messages.Report) -> str:
    return "ram" if message.report.get("kind") == "ram" else "vram"
