"""Saves an out-of-memory error in a file, as the messages that a dashboard would have received."""

import contextlib
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from mmgp import protocol
from mmgp._telemetry.recorder import VRAM, Failure
from mmgp.agent import messages
from mmgp.protocol import Message, files
from mmgp.protocol.history import History

_SECONDS_BETWEEN_REWRITES = 5


class PostMortem:
    def __init__(self, path: Path, hello: Message, history: History) -> None:
        self._path, self._hello, self._history = path, hello, history
        self._writing = threading.RLock()
        self._completed: Failure | None = None
        self._due = 0.0

    def note(self) -> None:
        """Appends the failure from the failing thread, because the process may die at once.

        It is quick in case it goes on.
        """
        with self._writing, contextlib.suppress(OSError):
            contents = [] if self._path.exists() else self._preamble()
            with self._path.open("ab") as file:
                file.write(_encoded([*contents, messages.failure(VRAM.failures[-1])]))

    def complete(self, is_urgent: bool) -> None:
        """Rewrites the file with a full report. The agent's thread calls this."""
        latest = VRAM.latest_failure
        if latest is None or latest is self._completed or (time.monotonic() < self._due and not is_urgent):
            return
        self._completed, self._due = latest, time.monotonic() + _SECONDS_BETWEEN_REWRITES
        contents = _encoded([*self._preamble(), messages.holders(), messages.report(VRAM)])
        draft = self._path.with_suffix(".draft")
        with self._writing, contextlib.suppress(OSError):
            draft.write_bytes(contents + _encoded([messages.failure(VRAM.latest_failure or latest)]))
            files.replace(draft, self._path)

    def _preamble(self) -> list[Message]:
        samples = {"type": "samples", "samples": list(self._history.samples)}
        return [self._hello, messages.status(), samples, messages.events_since(0)[0], messages.pages()]


def _encoded(contents: Iterable[Message]) -> bytes:
    return b"".join(map(protocol.encode, contents))
