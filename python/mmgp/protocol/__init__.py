"""What a process's agent and the dashboard agree on. docs/dashboard.md describes the messages."""

import contextlib
import json
import socket
import sys
import time
from pathlib import Path
from typing import Any

from mmgp.protocol import files
from mmgp.protocol.transport import Transport

if sys.platform == "win32":
    from mmgp.protocol import windows as _system
else:
    from mmgp.protocol import posix as _system

VERSION = 2
OLDEST_VERSION = 1  # A dashboard still reads its agents and their post-mortem files.
LONGEST_REQUEST = 4096
LONGEST_MESSAGE = 64 << 20
AGENT, POST_MORTEM = ".agent", ".post-mortem"
CLAIM = ".claim"  # An empty file with this suffix says that a process has taken the name of a recording.
# `send` needs this flag, because a job may have set SIGPIPE to end the process.
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_POST_MORTEMS_KEPT = 32
_SECONDS_A_POST_MORTEM_IS_KEPT = 24 * 3600
_SECONDS_A_CLAIM_IS_KEPT = 30 * 24 * 3600

Message = dict[str, Any]

TRANSPORT: Transport = _system
folder, listen, connect = TRANSPORT.folder, TRANSPORT.listen, TRANSPORT.connect


def tidy(place: Path) -> None:
    """Removes what dead processes have left."""
    for path in place.glob(f"*{AGENT}"):
        TRANSPORT.remove_if_stale(path)
    for path in place.glob(f"*{CLAIM}"):
        if _age(path) > _SECONDS_A_CLAIM_IS_KEPT:
            files.remove(path)
    for age_rank, path in enumerate(sorted(place.glob(f"*{POST_MORTEM}"), key=_age)):
        if age_rank >= _POST_MORTEMS_KEPT or _age(path) > _SECONDS_A_POST_MORTEM_IS_KEPT:
            files.remove(path)


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Parses a message. Raises ValueError for anything but a JSON object with a `type`."""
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
