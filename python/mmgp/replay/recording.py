"""Writes the running allocator's trace to a file."""

import atexit
import contextlib
import gzip
import os
import threading
from pathlib import Path

from mmgp.native import abi
from mmgp.native.vmm_alloc import Core
from mmgp.replay.trace import HEADER, VERSION

_SECONDS_BETWEEN_WRITES = 0.2
_SECONDS_TO_FINISH = 10


def path_for_this_rank(path: Path) -> Path:
    """`job.trace.gz` becomes `job.rank1.trace.gz` where there are several."""
    rank = os.environ.get("RANK", "")
    if not rank.isdecimal() or os.environ.get("WORLD_SIZE", "1") == "1":
        return path
    stem, dot, suffixes = path.name.partition(".")
    return path.with_name(f"{stem}.rank{rank}{dot}{suffixes}")


class Recording:
    """It must begin before the first allocation, and lasts until `close` or the process's end.

    Each write is of whole lines, and in a `.gz` file a whole member, so a job that is killed leaves a readable trace.
    """

    def __init__(self, core: Core, path: Path) -> None:
        self._core, self._path, self._process = core, path, os.getpid()
        self._file = path.open("wb", buffering=0)
        self._write(f"{HEADER} {VERSION}\n".encode())
        self._is_over = threading.Event()
        core.call("mmgp_set_tracing", 1)
        self._thread = threading.Thread(target=self._run, name="mmgp recording", daemon=True)
        self._thread.start()
        atexit.register(self.close)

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
        lines, is_last = abi.Bytes(), False
        try:
            while not is_last:
                is_last = self._is_over.wait(_SECONDS_BETWEEN_WRITES)
                self._core.call("mmgp_take_trace", lines)
                self._write(data := lines.read())
                if data.endswith(b"cut\n"):
                    raise OSError("the file could not keep up with the job")
        except OSError as error:
            self._complain(error)
        finally:
            self._core.call("mmgp_set_tracing", 0)
            self._file.close()

    def _write(self, data: bytes) -> None:
        rest = memoryview(gzip.compress(data, 1) if data and self._path.suffix == ".gz" else data)
        while rest:
            rest = rest[self._file.write(rest) :]
