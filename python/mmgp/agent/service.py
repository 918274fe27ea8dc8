"""The agent's thread."""

import contextlib
import os
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable

from mmgp import protocol
from mmgp._analysis.moments import Failure
from mmgp._install.host_memory import HOST_MEMORY
from mmgp._telemetry import events
from mmgp._telemetry.census import CENSUS
from mmgp._telemetry.recorder import RAM, VRAM
from mmgp._telemetry.uploads import UPLOADS
from mmgp._torch import callbacks
from mmgp.agent import messages
from mmgp.agent.link import Link
from mmgp.agent.post_mortem import PostMortem
from mmgp.agent.timeline import Timeline, Update
from mmgp.protocol import Message, files

_MOST_LINKS = 8
_MOST_WAKINGS = 4096
# These durations are in seconds.
_BETWEEN_BATCHES = 0.1  # Events that follow one another closely are sent together.
_BETWEEN_SAMPLES, _MOST_BETWEEN_SAMPLES = 1.0, 3.0
_LEAST_BETWEEN_MAPS, _MOST_BETWEEN_MAPS = 1, 5
_SHUTDOWN_TIMEOUT = 2
# The agent shares the GIL with the job, so it waits this many times as long as a sample or a map has taken.
_IDLE_PER_SAMPLE, _IDLE_PER_FRESH_SAMPLE, _IDLE_PER_MAP = 500, 20, 2000


class Agent:
    """Serves the dashboards from a thread. If anything in it fails, it warns once and turns itself off."""

    def __init__(self) -> None:
        place = protocol.folder()
        self.name = f"{os.getpid()}-{secrets.token_hex(3)}"
        self._path = place / f"{self.name}{protocol.AGENT}"
        self._acceptor = protocol.TRANSPORT.acceptor(protocol.listen(self._path), self._path)
        self._wake_receiver, self._wake_sender = socket.socketpair()
        self._wake_sender.setblocking(False)
        self._links: list[Link] = []
        self._selector, self._awaited = protocol.TRANSPORT.selector(), list[tuple[socket.socket, int, Link | None]]()
        self.timeline = Timeline()
        self._hello = messages.hello(self.name)
        self._status: Message = {}
        self._due = {"sample": 0.0, "fresh": 0.0, "pages": 0.0}
        self._seconds_a_sample = 0.0
        self._post_mortem = PostMortem(self._path.with_suffix(protocol.POST_MORTEM), self._hello, self.timeline)
        self._farewell: Message = {}  # It is empty until the agent is to close.
        VRAM.has_agent, VRAM.on_failure = True, self._note_failure
        self._thread = threading.Thread(target=self._run, name="mmgp agent", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def close(self, error: str = "") -> None:
        """Says farewell to the dashboards, with the error that the process is exiting of."""
        self._farewell = {"type": "bye", "error": error}
        self._wake()
        self._thread.join(2 * _SHUTDOWN_TIMEOUT)
        if self.is_running:  # It is too slow, and without a farewell the process would seem to have been killed.
            for link in self._links:
                with contextlib.suppress(OSError):
                    link.send(self._farewell)
            self._await_delivery()
        files.remove(self._path)

    def abandon(self) -> None:
        """Closes the sockets.

        A forked child calls this too, because its copies would keep the parent's connections open.
        """
        VRAM.has_agent, VRAM.on_failure, UPLOADS.times_waits = False, None, False
        for each in (
            *self._acceptor.sockets,
            self._wake_receiver,
            self._wake_sender,
            *(link.connection for link in self._links),
        ):
            each.close()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._wake_sender.send(b".", protocol.NO_SIGNAL)

    def _note_failure(self, failure: Failure) -> None:
        self._post_mortem.note(failure)
        if self._links:
            self._wake()

    def _run(self) -> None:
        try:
            protocol.tidy(self._path.parent)
            while not self._farewell:
                self._wait(self._seconds_of_rest(has_sent_events=self._tick()))
            self._send_final_state()
        except Exception as error:
            callbacks.warn(f"mmgp's agent has turned itself off, so no dashboard will see this process: {error!r}")
        finally:
            CENSUS.stand_down(at_once=True)
            files.remove(self._path)
            self.abandon()

    def _is_due(self, what: str) -> bool:
        return time.monotonic() >= self._due[what]

    def _seconds_of_rest(self, has_sent_events: bool) -> float:
        """Each waking takes the GIL from the job, so the thread sleeps until a sample is due or an event comes."""
        until_a_sample = max(self._due["sample"] - time.monotonic(), 0)
        if has_sent_events:
            return min(until_a_sample, _BETWEEN_BATCHES)
        if self._links:
            events.call_at_next(self._wake)
        return 0 if self._links_behind() else until_a_sample

    def _links_behind(self) -> list[Link]:
        cursor = events.cursor() if self._links else 0
        return [link for link in self._links if link.cursor != cursor]

    def _tick(self) -> bool:
        """Does what is due, and returns whether it has sent events."""
        if VRAM.core is not None:
            VRAM.core.relax_thread()
        UPLOADS.times_waits = bool(self._links)
        if self._is_due("sample"):
            self._sample()
        self._pass_on_updates()
        for link in (behind := self._links_behind()):
            message, link.cursor = messages.events_since(link.cursor)
            self._guarded(link, link.send, message)
        self._post_mortem.complete()
        return bool(behind)

    def _sample(self) -> None:
        HOST_MEMORY.check_pressure()
        CENSUS.stand_down()
        if self._links:
            CENSUS.take_now_and_then()
        start = time.thread_time()  # This clock can be coarse, so it counts only in a running mean.
        self.timeline.advance()
        if self._links and (status := messages.status(self.timeline.sampler.pinned)) != self._status:
            self._broadcast([status])
            self._status = status
        self._pass_on_updates()
        # A sample that describes many new origins says little of the next.
        seconds = min(time.thread_time() - start, 4 * _MOST_BETWEEN_SAMPLES / _IDLE_PER_SAMPLE)
        self._seconds_a_sample += (seconds - self._seconds_a_sample) / 16
        rest = min(max(self._seconds_a_sample * _IDLE_PER_SAMPLE, _BETWEEN_SAMPLES), _MOST_BETWEEN_SAMPLES)
        self._due["sample"] = time.monotonic() + rest

    def _pass_on_updates(self) -> None:
        for update in self.timeline.take_unread():
            for link in list(self._links):
                self._guarded(link, self._send_update, link, update)

    def _send_update(self, link: Link, update: Update) -> None:
        for message in link.translator.messages(update):
            link.send(message)

    def _wait(self, seconds: float) -> None:
        wanted: list[tuple[socket.socket, int, Link | None]] = [
            *((each, selectors.EVENT_READ, None) for each in (*self._acceptor.sockets, self._wake_receiver)),
            *(
                (link.connection, selectors.EVENT_READ | selectors.EVENT_WRITE * bool(link.unsent), link)
                for link in self._links
            ),
        ]
        if wanted != self._awaited:  # The old selector holds no system resource, so it need not be closed.
            self._selector, self._awaited = protocol.TRANSPORT.selector(), wanted
            for each in wanted:
                self._selector.register(*each)
        keys = [key for key, _ in self._selector.select(seconds)]
        if any(key.fileobj is self._wake_receiver for key in keys):
            self._wake_receiver.recv(_MOST_WAKINGS)
        ready = [key.data for key in keys if key.fileobj is not self._wake_receiver]
        for link in filter(None, ready):
            self._guarded(link, self._serve, link)
        # Pending connections are checked too, so that one that stays silent times out.
        if None in ready or len(self._acceptor.sockets) > 1:
            self._admit()

    def _admit(self) -> None:
        try:
            for connection in self._acceptor.admit():
                self._links.append(link := Link(connection))
                self._guarded(link, self._greet, link)
        except OSError:  # The job may have used up its file descriptors.
            time.sleep(_BETWEEN_SAMPLES)

    def _greet(self, link: Link) -> None:
        if len(self._links) > _MOST_LINKS:
            raise ValueError(f"{_MOST_LINKS} readers are connected already")
        link.send(self._hello)
        CENSUS.take_beside_the_job()
        link.send(messages.status(self.timeline.sampler.pinned))
        self._send_update(link, self.timeline.whole())
        self._due["sample"] = self._due["pages"] = 0

    def _serve(self, link: Link) -> None:
        link.flush()
        for request in link.receive():
            if request["type"] == "holders":
                self._send_holders(wants_a_sample=request.get("fresh") is True)
            elif request["type"] == "report" and request.get("kind") in ("vram", "ram"):
                link.send(messages.report(VRAM if request["kind"] == "vram" else RAM))
            elif request["type"] == "debug" and isinstance(request.get("on"), bool):
                messages.set_debugging(request["on"])
                self._due["sample"] = 0
            else:
                raise ValueError("a request is of no known kind")

    def _send_holders(self, wants_a_sample: bool) -> None:
        """The moments are sent unasked with each sample, so this usually leaves only the map."""
        if wants_a_sample := wants_a_sample and self._is_due("fresh"):
            self._sample()
            self._due["fresh"] = time.monotonic() + self._seconds_a_sample * _IDLE_PER_FRESH_SAMPLE
        if wants_a_sample or self._is_due("pages"):
            start = time.perf_counter()
            self._broadcast([messages.pages()])
            rest = (time.perf_counter() - start) * _IDLE_PER_MAP
            self._due["pages"] = time.monotonic() + min(max(rest, _LEAST_BETWEEN_MAPS), _MOST_BETWEEN_MAPS)

    def _broadcast(self, updates: Iterable[Message]) -> None:
        for message in updates:
            for link in list(self._links):
                self._guarded(link, link.send, message)

    def _guarded(self, link: Link, action: Callable[..., None], *arguments: object) -> None:
        """Runs `action`, and closes only this connection if it fails."""
        try:
            action(*arguments)
        except (OSError, ValueError) as error:
            with contextlib.suppress(OSError):
                link.send({"type": "error", "text": str(error)})
            link.close()
            self._links = [each for each in self._links if each is not link]

    def _send_final_state(self) -> None:
        if not self._links and not self.timeline.failures:
            return
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT / 2
        CENSUS.take_beside_the_job()
        self._due["sample"] = 0
        while self._tick() and time.monotonic() < deadline:
            pass
        self._post_mortem.complete(self._farewell)
        if self._links:
            self._broadcast([messages.pages(), self._farewell])
            self._broadcast(map(messages.report, (VRAM, RAM)))
        self._await_delivery()
        for link in self._links:
            link.close()

    def _await_delivery(self) -> None:
        slow, deadline = self._links, time.monotonic() + _SHUTDOWN_TIMEOUT
        while (slow := [link for link in slow if not link.finish()]) and time.monotonic() < deadline:
            time.sleep(0.01)
