"""What a process's agent and the dashboard agree on. docs/dashboard.md describes the messages."""

import contextlib
import json
import os
import socket
import stat
import time
from pathlib import Path
from typing import Any

VERSION = 1
LONGEST_REQUEST = 4096
LONGEST_MESSAGE = 64 << 20
AGENT, POST_MORTEM = ".agent", ".post-mortem"
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # For `send`: a job may have SIGPIPE set to end it.
_POST_MORTEMS_KEPT = 32
_SECONDS_A_POST_MORTEM_IS_KEPT = 24 * 3600

Message = dict[str, Any]


def folder() -> Path:
    """Where this user's sockets are. It raises OSError if anyone else could reach it."""
    if os.name != "posix":
        raise OSError("The agent and the dashboard do not run on this system.")
    shared = Path("/tmp")  # A job's own TMPDIR would hide it.
    path = Path(os.environ.get("MMGP_RUNTIME_DIR") or shared / f"mmgp-{os.getuid()}")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{path} must be a folder that is yours alone. Fix it, or set MMGP_RUNTIME_DIR.")
    return path


def listen(path: Path) -> socket.socket:
    """It gets its name only once it answers, so that nobody takes it for a stale one."""
    listener, draft = socket.socket(socket.AF_UNIX), path.with_name(f"{os.getpid()}.new")
    try:
        draft.unlink(missing_ok=True)
        listener.bind(str(draft))
        draft.chmod(0o600)
        listener.listen()
        draft.replace(path)
    except OSError:
        listener.close()
        raise
    return listener


def connect(path: Path) -> socket.socket | None:
    """None if nobody answers. A socket whose process has gone is removed."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(1)
    try:
        connection.connect(str(path))
    except OSError as error:
        connection.close()
        if isinstance(error, ConnectionRefusedError):
            path.unlink(missing_ok=True)
        return None
    return connection


def tidy(place: Path) -> None:
    """Removes what dead processes have left."""
    for path in place.glob(f"*{AGENT}"):
        if not Path("/proc", path.name.partition("-")[0]).exists() and (connection := connect(path)):
            connection.close()
    for age_rank, path in enumerate(sorted(place.glob(f"*{POST_MORTEM}"), key=_age)):
        if age_rank >= _POST_MORTEMS_KEPT or _age(path) > _SECONDS_A_POST_MORTEM_IS_KEPT:
            path.unlink(missing_ok=True)


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def decode(line: bytes) -> Message:
    """It raises ValueError for anything but an object with a `type`."""
    try:
        message = json.loads(line)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        raise ValueError("it is not an object with a type")
    return message


def _age(path: Path) -> float:
    with contextlib.suppress(OSError):
        return time.time() - path.stat().st_mtime
    return 0
