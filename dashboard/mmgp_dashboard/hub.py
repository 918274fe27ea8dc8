"""Finds the user's agents and what dead processes have left, and listens to each."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import ValidationError

from mmgp import protocol
from mmgp_dashboard.process import Process

_ENDED_KEPT = 32
_MOST_CONNECTING = 64
# In seconds.
_BETWEEN_LOOKS = 0.25
_BEFORE_RETRYING = 5
_BETWEEN_HOLDERS = 10  # So that a job that is killed unwatched has a recent state too.


class Hub:
    def __init__(self, folder: Path) -> None:
        self.processes: dict[str, Process] = {}
        self.news = asyncio.Event()  # It is set, and replaced, at each change.
        self._folder = folder
        self._listening: dict[str, asyncio.Task[None]] = {}
        self._exhumed: set[Path] = set()
        self._connecting = ThreadPoolExecutor(_MOST_CONNECTING)  # Its own, as a silent peer holds a thread for long.

    async def run(self) -> None:
        protocol.tidy(self._folder)
        asked = time.monotonic()
        while True:
            self._listening = {name: task for name, task in self._listening.items() if not task.done()}
            for path in self._folder.glob(f"*{protocol.AGENT}"):
                if path.stem not in self._listening:
                    self._listening[path.stem] = asyncio.create_task(self._listen(path))
            remains = set(self._folder.glob(f"*{protocol.POST_MORTEM}"))
            self._exhumed &= remains
            for path in remains - self._exhumed:
                if not path.with_suffix(protocol.AGENT).exists():
                    self._exhume(path)
            for name in [name for name, each in self.processes.items() if each.writer is None][:-_ENDED_KEPT]:
                del self.processes[name]
            if time.monotonic() - asked > _BETWEEN_HOLDERS:
                asked = time.monotonic()
                for process in self.processes.values():
                    process.tell({"type": "holders"})
            await asyncio.sleep(_BETWEEN_LOOKS)

    async def _listen(self, path: Path) -> None:
        connection = await asyncio.get_running_loop().run_in_executor(self._connecting, protocol.connect, path)
        if connection is None:
            await asyncio.sleep(_BEFORE_RETRYING)
            return
        reader, writer = await asyncio.open_connection(sock=connection, limit=protocol.LONGEST_MESSAGE)
        process = self.processes.setdefault(path.stem, Process(path.stem))
        process.writer, process.state, process.problem = writer, "running", ""
        process.tell({"type": "holders"})
        try:
            while True:
                process.hear(await reader.readuntil())
                self._announce()
                await asyncio.sleep(0)
        except (asyncio.IncompleteReadError, OSError):
            if process.state == "running":
                process.state = "faulty" if process.problem else "killed"
        except (ValueError, asyncio.LimitOverrunError) as error:
            process.state, process.problem = "faulty", _explain(error)
        finally:
            process.writer = None
            writer.transport.abort()
            self._announce()
        if process.state == "faulty":
            await asyncio.sleep(_BEFORE_RETRYING)

    def _exhume(self, path: Path) -> None:
        self._exhumed.add(path)
        remains = Process(path.stem)
        with contextlib.suppress(OSError), path.open("rb") as file:
            try:
                for line in iter(lambda: file.readline(protocol.LONGEST_MESSAGE), b""):
                    remains.hear(line)
            except ValueError as error:
                remains.state, remains.problem = "faulty", _explain(error)
        known = self.processes.setdefault(path.stem, remains)
        if remains.failure and (known.failure is None or known.failure.time_s < remains.failure.time_s):
            known.failure = remains.failure
        known.reports = remains.reports | known.reports
        self._announce()

    def _announce(self) -> None:
        news, self.news = self.news, asyncio.Event()
        news.set()


def _explain(error: Exception) -> str:
    if isinstance(error, asyncio.LimitOverrunError):
        return f"It sent a message of over {protocol.LONGEST_MESSAGE >> 20} MiB."
    reason = error.errors(include_input=False)[0]["msg"] if isinstance(error, ValidationError) else str(error)
    return f"It sent a malformed message: {reason[:200]}."
