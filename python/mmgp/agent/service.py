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
from mmgp._install.host_memory import HOST_MEMORY
from mmgp._telemetry.recorder import RAM, VRAM, Failure
from mmgp._torch import callbacks
from mmgp.agent import messages
from mmgp.agent.link import Link
from mmgp.agent.post_mortem import PostMortem
from mmgp.agent.sampler import Sampler
from mmgp.allocator import events
from mmgp.protocol import Message, files
from mmgp.protocol.history import History

_DETAIL = 200
_MOST_LINKS = 8
# These durations are in seconds.
_TICK = 0.08
_SAMPLES_WATCHED, _SAMPLES_UNWATCHED = 0.5, 1.0
_SHUTDOWN_TIMEOUT = 2
# After listing who holds memory, the agent waits this many times as long before it does so again.
_IDLE_PER_BUSY = 1000
_LEAST_REST, _MOST_REST = 1, 5


class Agent:
    """Serves the dashboards from a thread. If anything in it fails, it warns once and turns itself off."""

    def __init__(self) -> None:
        place = protocol.folder()
        self.name = f"{os.getpid()}-{secrets.token_hex(3)}"
        self._path = place / f"{self.name}{protocol.AGENT}"
        self._acceptor = protocol.TRANSPORT.acceptor(protocol.listen(self._path), self._path)
        self._wake_receiver, self._wake_sender = socket.socketpair()
        self._links: list[Link] = []
        self._selector, self._awaited = protocol.TRANSPORT.selector(), list[tuple[socket.socket, int, Link | None]]()
        self._history = History(_DETAIL)
        self._sampler = Sampler()
        self._hello = messages.hello(self.name)
        self._status: Message = {}
        self._last_failure_sent: Failure | None = None
        self._due = {"sample": 0.0, "holders": 0.0}
        self._post_mortem = PostMortem(self._path.with_suffix(protocol.POST_MORTEM), self._hello, self._history)
        self._is_closing = False
        VRAM.has_agent, VRAM.on_failure = True, self._post_mortem.note
        self._thread = threading.Thread(target=self._run, name="mmgp agent", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._is_closing = True
        with contextlib.suppress(OSError):
            self._wake_sender.send(b".", protocol.NO_SIGNAL)
        self._thread.join(2 * _SHUTDOWN_TIMEOUT)
        files.remove(self._path)

    def abandon(self) -> None:
        """Closes the sockets.

        A forked child calls this too, because its copies would keep the parent's connections open.
        """
        VRAM.has_agent, VRAM.on_failure = False, None
        for each in (
            *self._acceptor.sockets,
            self._wake_receiver,
            self._wake_sender,
            *(link.connection for link in self._links),
        ):
            each.close()

    def _run(self) -> None:
        try:
            protocol.tidy(self._path.parent)
            while not self._is_closing:
                self._tick()
                self._wait(_TICK if self._links else _SAMPLES_UNWATCHED)
            self._send_final_state()
        except Exception as error:
            callbacks.warn(f"mmgp's agent has turned itself off, so no dashboard will see this process: {error!r}")
        finally:
            files.remove(self._path)
            self.abandon()

    def _is_due(self, what: str) -> bool:
        return time.monotonic() >= self._due[what]

    def _tick(self) -> None:
        if VRAM.core is not None:
            VRAM.core.relax_thread()
        if self._is_due("sample"):
            self._due["sample"] = (
                time.monotonic() + (_SAMPLES_WATCHED if self._links else _SAMPLES_UNWATCHED) - _TICK / 2
            )
            HOST_MEMORY.check_pressure()
            self._history.add(sample := self._sampler.sample())
            self._broadcast([{"type": "samples", "samples": [sample]}])
            if self._links and (status := messages.status()) != self._status:
                self._broadcast([status])
                self._status = status
        if self._links:
            cursor = events.cursor()
            for link in [each for each in self._links if each.cursor != cursor]:
                message, link.cursor = messages.events_since(link.cursor)
                self._guarded(link, link.send, message)
        latest = VRAM.latest_failure
        if latest is not None and latest is not self._last_failure_sent and self._links:
            self._last_failure_sent = latest
            self._broadcast([messages.failure(latest)])
        self._post_mortem.complete(is_urgent=self._is_closing)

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
        ready = [key.data for key, _ in self._selector.select(seconds)]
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
            time.sleep(_SAMPLES_UNWATCHED)

    def _greet(self, link: Link) -> None:
        if len(self._links) > _MOST_LINKS:
            raise ValueError(f"{_MOST_LINKS} readers are connected already")
        for message in (self._hello, messages.status(), {"type": "samples", "samples": self._history.samples}):
            link.send(message)
        self._last_failure_sent = None

    def _serve(self, link: Link) -> None:
        link.flush()
        for request in link.receive():
            if request["type"] == "holders":
                self._send_holders()
            elif request["type"] == "report" and request.get("kind") in ("vram", "ram"):
                link.send(messages.report(VRAM if request["kind"] == "vram" else RAM))
            elif request["type"] == "debug" and isinstance(request.get("on"), bool):
                messages.set_debugging(request["on"])
                self._due["sample"] = self._due["holders"] = 0
            else:
                raise ValueError("a request is of no known kind")

    def _send_holders(self) -> None:
        if self._is_due("holders"):
            start = time.perf_counter()  # A thread's own clock can be too coarse.
            self._broadcast([messages.holders(), messages.pages()])
            rest = (time.perf_counter() - start) * _IDLE_PER_BUSY
            self._due["holders"] = time.monotonic() + min(max(rest, _LEAST_REST), _MOST_REST)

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
        if self._links or VRAM.failures:
            self._due = dict.fromkeys(self._due, 0.0)
            self._tick()
        if self._links:
            self._broadcast(
                [messages.holders(), messages.pages(), messages.report(VRAM), messages.report(RAM), {"type": "bye"}]
            )
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT
        while (slow := [link for link in self._links if link.unsent]) and time.monotonic() < deadline:
            time.sleep(0.01)
            for link in slow:
                self._guarded(link, link.flush)
        for link in self._links:
            link.close()
