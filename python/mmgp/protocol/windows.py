"""The transport on Windows, where CPython has no Unix sockets."""

import contextlib
import os
import selectors
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from mmgp.protocol.tcp import acceptor, connect, listen, listen_on_port, remove_if_stale
from mmgp.protocol.transport import runtime_folder
from mmgp.protocol.wide_selector import WideSelector

assert sys.platform == "win32"

__all__ = [
    "acceptor",
    "connect",
    "folder",
    "inherit",
    "listen",
    "listen_on_port",
    "remove_if_stale",
    "selector",
    "start",
]

_MARK = b"mmgp-handover:"  # This marks the child's own lines, because Python's start-up may print too.


def folder() -> Path:
    local = Path(os.environ.get("LOCALAPPDATA") or os.path.expanduser(r"~\AppData\Local"))
    return runtime_folder(local / "mmgp-runtime").absolute()


def selector() -> selectors.BaseSelector:
    return WideSelector()


def start(command: list[str], sockets: Sequence[socket.socket], place: Path, env: Mapping[str, str]) -> None:
    """The child says which process it is, since a virtual environment's python.exe only starts another.

    That python.exe also keeps its handles to the end, so it is given none of this process's streams: whoever reads
    them would wait for it.
    """
    child = _detached(command, place, env)
    assert child.stdin is not None
    assert child.stdout is not None
    try:
        with child.stdin:
            pid = int(_next_word(child.stdout))
            child.stdin.write(b" ".join(each.share(pid).hex().encode() for each in sockets) + b"\n")
            _next_word(child.stdout)  # The sockets must stay open until the child has received them.
    finally:
        threading.Thread(target=_relay, args=(child, child.stdout), name="mmgp dashboard", daemon=True).start()


def inherit(arguments: Sequence[str]) -> list[socket.socket]:
    os.write(1, b"%s%d\n" % (_MARK, os.getpid()))
    sockets = [socket.fromshare(bytes.fromhex(each)) for each in sys.stdin.readline().split()]
    if not sockets:
        sys.exit("mmgp: the process that started the dashboard has handed it no sockets.")
    os.write(1, _MARK + b"\n")
    return sockets


def _detached(command: list[str], place: Path, env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """Starts the server with a hidden console. Without one, a virtual environment's Python would open a visible one."""

    def with_flags(flags: int) -> "subprocess.Popen[bytes]":
        flags |= subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
        pipe, merged = subprocess.PIPE, subprocess.STDOUT
        return subprocess.Popen(
            command, bufsize=0, env=env, cwd=place, stdin=pipe, stdout=pipe, stderr=merged, creationflags=flags
        )

    try:
        return with_flags(subprocess.CREATE_BREAKAWAY_FROM_JOB)
    except PermissionError:  # This process's job object does not let children break away.
        return with_flags(0)


def _next_word(output: IO[bytes]) -> bytes:
    said = b""
    for line in output:
        if _MARK in line:
            return line.partition(_MARK)[2]
        said += line
    raise OSError(f"The dashboard's server has ended as it started. {said.decode(errors='replace')}".strip())


def _relay(child: "subprocess.Popen[bytes]", output: IO[bytes]) -> None:
    with child:
        while said := output.read(4096):
            with contextlib.suppress(OSError):
                os.write(2, said.replace(b"\r\n", b"\n"))
