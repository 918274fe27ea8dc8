"""Saves an out-of-memory error in a file, as the messages that a dashboard would have received."""

import contextlib
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from mmgp import protocol
from mmgp._analysis.moments import Failure
from mmgp.agent import messages
from mmgp.agent.timeline import Timeline, Update
from mmgp.agent.translator import Translator
from mmgp.protocol import Message, files

# These durations are in seconds. They spare a job that catches one error after another.
_BETWEEN_SAMPLES = 0.1
_BETWEEN_REWRITES, _IDLE_PER_REWRITE = 5, 200


class PostMortem:
    def __init__(self, path: Path, hello: Message, timeline: Timeline) -> None:
        self._path, self._hello, self._timeline = path, hello, timeline
        self._writing = threading.RLock()
        self._translator = Translator()
        self._is_complete = True
        self._due = {"sample": 0.0, "rewrite": 0.0}

    def note(self, failure: Failure) -> None:
        """Appends the failure from the failing thread, because the process may die at once.

        It is quick in case it goes on.
        """
        with self._writing, contextlib.suppress(OSError):
            self._is_complete = False
            if time.monotonic() < self._due["sample"]:
                update = self._timeline.add_failure(failure)
            else:
                update = self._timeline.advance(failure)
                self._due["sample"] = time.monotonic() + _BETWEEN_SAMPLES
            contents = (
                self._translator.messages(update)
                if self._path.exists()
                else self._whole(self._timeline.whole(is_brief=True))
            )
            with self._path.open("ab") as file:
                file.write(_encoded(contents))

    def complete(self, farewell: Message | None = None) -> None:
        """Rewrites the file with the whole history, after a failure or at the exit. The agent's thread calls this."""
        start = time.monotonic()
        if not self._timeline.failures or (farewell is None and (self._is_complete or start < self._due["rewrite"])):
            return
        draft = self._path.with_suffix(".draft")
        with self._writing, contextlib.suppress(OSError):
            self._is_complete = True
            try:
                draft.write_bytes(_encoded([*self._whole(self._timeline.whole()), *filter(None, [farewell])]))
                files.replace(draft, self._path)
            except OSError:
                self._translator = Translator()  # The file that stays has not been told of the same origins.
                files.remove(draft)
        self._due["rewrite"] = time.monotonic() + max(_BETWEEN_REWRITES, (time.monotonic() - start) * _IDLE_PER_REWRITE)

    def _whole(self, update: Update) -> list[Message]:
        self._translator = Translator()
        preamble = [self._hello, messages.status(self._timeline.sampler.pinned), messages.latest_events()]
        return [*preamble, *self._translator.messages(update), messages.pages()]


def _encoded(contents: Iterable[Message]) -> bytes:
    return b"".join(map(protocol.encode, contents))
