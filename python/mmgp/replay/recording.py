"""Writes the running allocator's trace to a file."""

import atexit
import contextlib
import gzip
import os
import secrets
import threading
import zlib
from multiprocessing import util
from pathlib import Path

from mmgp import notes, protocol, variables
from mmgp._telemetry.listeners import OOM_LISTENERS
from mmgp.native.vmm_alloc import Core
from mmgp.replay.syntax import END, HEADER, OUT_OF_MEMORY, VERSION
from mmgp.sizes import LARGEST

_REQUEST = "_MMGP_RECORD"  # This environment variable holds a name for the job, a colon and the path.
_NO_USES = "_MMGP_RECORD_NO_USES"
_SECONDS_BETWEEN_WRITES = 0.2
_SECONDS_TO_FINISH = 10


def path_for_this_rank(path: Path) -> Path:
    """Returns the trace's path. With several ranks, `job.trace.gz` becomes `job.rank1.trace.gz`."""
    rank = variables.rank()
    if rank is None or os.environ.get("WORLD_SIZE", "1") == "1":
        return path
    return _marked(path, f"rank{rank}")


def ask_of_all_processes(path: Path, with_uses: bool = True) -> None:
    """Makes this process and its descendants record traces. Raises OSError if the file cannot be written."""
    own = path_for_this_rank(path)
    is_new = not os.path.lexists(own)
    if not own.exists() or own.is_file() or own.is_dir():  # Opening a pipe would end its reader.
        own.open("ab").close()
    if is_new:
        own.unlink(missing_ok=True)
    os.environ[_REQUEST] = f"{secrets.token_hex(8)}:{path.absolute()}"
    os.environ[_NO_USES] = "" if with_uses else "1"


def wants_uses() -> bool:
    return bool(os.environ.get(_REQUEST)) and not os.environ.get(_NO_USES)


def prepare(core: Core) -> None:
    """If a recording is asked for, the core notes its requests from now on."""
    if os.environ.get(_REQUEST):
        core.telemetry.set_tracing(True)


def begin(core: Core) -> None:
    """Starts writing this process's trace, if one was requested. The first process to claim a file name gets it."""
    job, _, name = os.environ.get(_REQUEST, "").partition(":")
    if not name:
        return
    path = path_for_this_rank(Path(name))
    try:
        try:
            claim = f"{job}-{zlib.crc32(os.fsencode(path.name))}{protocol.CLAIM}"
            (protocol.folder() / claim).touch(exist_ok=False)
        except FileExistsError:
            path = _marked(path, f"pid{os.getpid()}")
        OOM_LISTENERS.append(Recording(core, path).note_oom)
    except OSError as error:
        core.telemetry.set_tracing(False)
        notes.tell(f"mmgp cannot record this process in {path}: {error}.")


def _marked(path: Path, mark: str) -> Path:
    stem, dot, suffixes = path.name.partition(".")
    return path.with_name(f"{stem}.{mark}{dot}{suffixes}")


class Recording:
    """Writes a trace from before the first allocation until `close` or the process's end.

    Each write is of whole lines, and in a `.gz` file a whole member, so a job that is killed leaves a readable trace.
    Only a trace that has lost nothing gets its last line, `end`.
    """

    def __init__(self, core: Core, path: Path) -> None:
        self._core, self._path, self._process = core, path, os.getpid()
        self._file = path.open("wb", buffering=0)
        try:
            self._write(f"{HEADER} {VERSION}\n".encode())
        except OSError:
            self._file.close()
            if path.is_file() and not path.is_symlink():
                path.unlink()  # An empty file would read as the trace of a job that needs no memory.
            raise
        self._unwritten: list[bytes] = []
        self._lock = threading.RLock()
        self._is_over = threading.Event()
        core.telemetry.set_tracing(True)
        self._thread = threading.Thread(target=self._run, name="mmgp recording", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        # A forked multiprocessing worker runs these finalizers, but not those of atexit.
        util.Finalize(None, self.close, exitpriority=0)

    def note_oom(self, device: int, size: int) -> None:
        """Adds a request that has just failed. It must come before the frees that the error leads to."""
        with self._lock:
            if not self._file.closed:
                line = f"{OUT_OF_MEMORY} {min(size, LARGEST)} {device}\n"
                self._unwritten.append(self._core.telemetry.take_trace() + line.encode())

    def close(self) -> None:
        if os.getpid() == self._process:
            self._is_over.set()
            self._thread.join(_SECONDS_TO_FINISH)
            if self._thread.is_alive():
                self._complain("writing it has stalled")

    def _complain(self, reason: object) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"mmgp: the trace in {self._path} ends early: {reason}\n".encode(errors="replace"))

    def _run(self) -> None:
        is_last = False
        try:
            while not is_last:
                is_last = self._is_over.wait(_SECONDS_BETWEEN_WRITES)
                self._core.relax_thread()
                lines, cut, _ = self._take().partition(b"cut\n")
                self._write(lines + (cut or f"{END}\n".encode() * is_last))
                if cut:
                    raise OSError("the file could not keep up with the job")
        except OSError as error:
            self._complain(error)
        finally:
            self._core.telemetry.set_tracing(False)
            self._file.close()

    def _take(self) -> bytes:
        with self._lock:
            earlier, self._unwritten = self._unwritten, []
            return b"".join([*earlier, self._core.telemetry.take_trace()])

    def _write(self, data: bytes) -> None:
        rest = memoryview(gzip.compress(data, 1) if data and self._path.suffix == ".gz" else data)
        while rest:
            rest = rest[self._file.write(rest) :]
