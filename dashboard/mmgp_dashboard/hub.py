"""Connects to the user's agents, and reads the post-mortem files of processes that have died."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import ValidationError

from mmgp import protocol
from mmgp_dashboard.connection import Connection
from mmgp_dashboard.process import Process

_ENDED_KEPT = 32
_MOST_CONNECTING = 64
# These durations are in seconds.
_POLL_INTERVAL = 0.25
_BEFORE_RETRYING = 5
_BETWEEN_HOLDERS = 10  # Regular requests leave a recent map of the pages, even of a job that nobody watches.


class Hub:
    def __init__(self, folder: Path) -> None:
        self.processes: dict[str, Process] = {}
        self.changed = asyncio.Event()  # Each change sets this event and replaces it with a new one.
        self.version = 0
        self._folder = folder
        self._listening: dict[str, asyncio.Task[None]] = {}
        self._post_mortems_read: set[Path] = set()
        # Connecting has its own threads, because a peer that does not answer blocks one for a long time.
        self._connecting = ThreadPoolExecutor(_MOST_CONNECTING)

    async def run(self) -> None:
        protocol.tidy(self._folder)
        asked = time.monotonic()
        while True:
            self._listening = {name: task for name, task in self._listening.items() if not task.done()}
            for path in self._folder.glob(f"*{protocol.AGENT}"):
                if path.stem not in self._listening:
                    self._listening[path.stem] = asyncio.create_task(self._listen(path))
            saved = set(self._folder.glob(f"*{protocol.POST_MORTEM}"))
            self._post_mortems_read &= saved
            for path in saved - self._post_mortems_read:
                # What a connection has yet to deliver is older than what the file adds.
                is_connected = path.stem in self.processes and self.processes[path.stem].connection is not None
                if not path.with_suffix(protocol.AGENT).exists() and not is_connected:
                    self._read_post_mortem(path)
            self._forget_old_ones()
            if time.monotonic() - asked > _BETWEEN_HOLDERS:
                asked = time.monotonic()
                for process in self.processes.values():
                    process.send({"type": "holders"})
            await asyncio.sleep(_POLL_INTERVAL)

    def _forget_old_ones(self) -> None:
        """Those that ran out of memory are counted apart, so that a run of short jobs does not push them out."""
        ended = [(name, each) for name, each in self.processes.items() if each.connection is None]
        for has_failed in (False, True):
            alike = [name for name, each in ended if bool(each.holdings.failures) == has_failed]
            for name in alike[:-_ENDED_KEPT]:
                del self.processes[name]

    async def _listen(self, path: Path) -> None:
        connected = await asyncio.get_running_loop().run_in_executor(self._connecting, protocol.connect, path)
        if connected is None:
            await asyncio.sleep(_BEFORE_RETRYING)
            return
        connection = await Connection.over(connected)
        process = self.processes.setdefault(path.stem, Process(path.stem))
        process.connection = connection
        if process.state in ("gone", "killed"):  # An agent that has dropped the connection seems to be killed too.
            process.state = "running"
        try:
            await self._follow(process, connection)
        except asyncio.IncompleteReadError:  # The process has ended before it accepted the connection.
            if process.state == "running":  # An agent that exits removes its file before it stops listening.
                process.state = "killed" if path.exists() else "gone"
        except (ValueError, asyncio.LimitOverrunError) as error:
            process.state, process.problem = "faulty", _explain(error)
        finally:
            process.connection = None
            process.version += 1
            if process.state != "faulty":  # A faulty one is tried again.
                process.holdings.shrink()
            connection.close()
            self._announce()
        if process.state == "faulty":
            await asyncio.sleep(_BEFORE_RETRYING)

    async def _follow(self, process: Process, connection: Connection) -> None:
        """Applies the agent's messages until it leaves. Raises IncompleteReadError if it has sent none."""
        line = await connection.read_line()
        process.state, process.problem = "running", ""
        process.send({"type": "holders"})
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                process.receive(line)
                self._announce()
                await asyncio.sleep(0)
                line = await connection.read_line()
        if process.state == "running":
            process.state = "faulty" if process.problem else "killed"

    def _read_post_mortem(self, path: Path) -> None:
        self._post_mortems_read.add(path)
        saved = _read(path, Process(path.stem))
        known = self.processes.setdefault(path.stem, saved)
        if known is not saved and saved.state != "faulty":
            _read(path, known, is_stale=saved.latest_time < known.latest_time)
        self._announce()

    def _announce(self) -> None:
        changed, self.changed = self.changed, asyncio.Event()
        self.version += 1
        changed.set()


def _read(path: Path, process: Process, is_stale: bool = False) -> Process:
    with contextlib.suppress(OSError), path.open("rb") as file:
        try:
            for line in iter(lambda: file.readline(protocol.LONGEST_MESSAGE), b""):
                # A process that is killed while it appends leaves a part of a line.
                if line.endswith(b"\n") or len(line) == protocol.LONGEST_MESSAGE or process.hello is None:
                    process.receive(line, is_stale)
        except ValueError as error:
            process.state, process.problem = "faulty", _explain(error)
    return process


def _explain(error: Exception) -> str:
    if isinstance(error, asyncio.LimitOverrunError):
        return f"It sent a message of over {protocol.LONGEST_MESSAGE >> 20} MiB."
    reason = error.errors(include_input=False)[0]["msg"] if isinstance(error, ValidationError) else str(error)
    return f"It sent a malformed message: {reason[:200]}."
