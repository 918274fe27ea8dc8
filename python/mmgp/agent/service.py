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
# In seconds.
_TICK = 0.08
_SAMPLES_WATCHED, _SAMPLES_UNWATCHED = 0.5, 1.0
_LAST_WORDS = 2
_IDLE_PER_BUSY = 1000  # After it has worked out the holders, it rests this many times as long.
_LEAST_REST, _MOST_REST = 1, 5


class Agent:
    """If anything in it fails, it warns once and turns itself off."""

    def __init__(self) -> None:
        place = protocol.folder()
        self.name = f"{os.getpid()}-{secrets.token_hex(3)}"
        self._path = place / f"{self.name}{protocol.AGENT}"
        self._door = protocol.TRANSPORT.door(protocol.listen(self._path), self._path)
        self._bell, self._clapper = socket.socketpair()
        self._links: list[Link] = []
        self._selector, self._awaited = protocol.TRANSPORT.selector(), list[tuple[socket.socket, int, Link | None]]()
        self._history = History(_DETAIL)
        self._sampler = Sampler()
        self._hello = messages.hello(self.name)
        self._status: Message = {}
        self._told: Failure | None = None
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
            self._clapper.send(b".", protocol.NO_SIGNAL)
        self._thread.join(2 * _LAST_WORDS)
        files.remove(self._path)

    def abandon(self) -> None:
        """For a forked child too, whose copies would keep the parent's connections open."""
        VRAM.has_agent, VRAM.on_failure = False, None
        for each in (*self._door.sockets, self._bell, self._clapper, *(link.connection for link in self._links)):
            each.close()

    def _run(self) -> None:
        try:
            protocol.tidy(self._path.parent)
            while not self._is_closing:
                self._tick()
                self._wait(_TICK if self._links else _SAMPLES_UNWATCHED)
            self._say_goodbye()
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
            self._history.add(sample := self._sampler.sample())
            self._to_all([{"type": "samples", "samples": [sample]}])
            if self._links and (status := messages.status()) != self._status:
                self._to_all([status])
                self._status = status
        if self._links:
            cursor = events.cursor()
            for link in [each for each in self._links if each.cursor != cursor]:
                message, link.cursor = messages.events_since(link.cursor)
                self._guarded(link, link.send, message)
        latest = VRAM.latest_failure
        if latest is not None and latest is not self._told and self._links:
            self._told = latest
            self._to_all([messages.failure(latest)])
        self._post_mortem.complete(is_urgent=self._is_closing)

    def _wait(self, seconds: float) -> None:
        wanted: list[tuple[socket.socket, int, Link | None]] = [
            *((each, selectors.EVENT_READ, None) for each in (*self._door.sockets, self._bell)),
            *(
                (link.connection, selectors.EVENT_READ | selectors.EVENT_WRITE * bool(link.unsent), link)
                for link in self._links
            ),
        ]
        if wanted != self._awaited:  # A selector holds nothing of the system's, so it needs no closing.
            self._selector, self._awaited = protocol.TRANSPORT.selector(), wanted
            for each in wanted:
                self._selector.register(*each)
        ready = [key.data for key, _ in self._selector.select(seconds)]
        for link in filter(None, ready):
            self._guarded(link, self._serve, link)
        if None in ready or len(self._door.sockets) > 1:  # A caller that stays silent is turned away in time.
            self._admit()

    def _admit(self) -> None:
        try:
            for connection in self._door.admit():
                self._links.append(link := Link(connection))
                self._guarded(link, self._greet, link)
        except OSError:  # As when the job has used up its descriptors.
            time.sleep(_SAMPLES_UNWATCHED)

    def _greet(self, link: Link) -> None:
        if len(self._links) > _MOST_LINKS:
            raise ValueError(f"{_MOST_LINKS} readers are connected already")
        for message in (self._hello, messages.status(), {"type": "samples", "samples": self._history.samples}):
            link.send(message)
        self._told = None

    def _serve(self, link: Link) -> None:
        link.flush()
        for request in link.receive():
            if request["type"] == "holders":
                self._tell_holders()
            elif request["type"] == "report" and request.get("kind") in ("vram", "ram"):
                link.send(messages.report(VRAM if request["kind"] == "vram" else RAM))
            elif request["type"] == "debug" and isinstance(request.get("on"), bool):
                messages.set_debugging(request["on"])
                self._due["sample"] = self._due["holders"] = 0
            else:
                raise ValueError("a request is of no known kind")

    def _tell_holders(self) -> None:
        if self._is_due("holders"):
            start = time.perf_counter()  # A thread's own clock can be too coarse.
            self._to_all([messages.holders(), messages.pages()])
            rest = (time.perf_counter() - start) * _IDLE_PER_BUSY
            self._due["holders"] = time.monotonic() + min(max(rest, _LEAST_REST), _MOST_REST)

    def _to_all(self, news: Iterable[Message]) -> None:
        for message in news:
            for link in list(self._links):
                self._guarded(link, link.send, message)

    def _guarded(self, link: Link, action: Callable[..., None], *arguments: object) -> None:
        """A reader's fault costs only its own connection."""
        try:
            action(*arguments)
        except (OSError, ValueError) as error:
            with contextlib.suppress(OSError):
                link.send({"type": "error", "text": str(error)})
            link.close()
            self._links = [each for each in self._links if each is not link]

    def _say_goodbye(self) -> None:
        if self._links or VRAM.failures:
            self._due = dict.fromkeys(self._due, 0.0)
            self._tick()
        if self._links:
            self._to_all(
                [messages.holders(), messages.pages(), messages.report(VRAM), messages.report(RAM), {"type": "bye"}]
            )
        deadline = time.monotonic() + _LAST_WORDS
        while (slow := [link for link in self._links if link.unsent]) and time.monotonic() < deadline:
            time.sleep(0.01)
            for link in slow:
                self._guarded(link, link.flush)
        for link in self._links:
            link.close()
