"""The transport of Unix sockets. The folder's permissions keep other users out."""

import contextlib
import os
import selectors
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mmgp.protocol.transport import runtime_folder

assert sys.platform != "win32"


def folder() -> Path:
    # TMPDIR is ignored, because a job with its own would be hidden from the dashboard.
    return runtime_folder(Path("/tmp", f"mmgp-{os.getuid()}"))


def listen(path: Path) -> socket.socket:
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


class _PlainAcceptor:
    def __init__(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self.sockets = [listener]

    def admit(self) -> Iterator[socket.socket]:
        with contextlib.suppress(BlockingIOError):
            while True:
                yield self.sockets[0].accept()[0]


def acceptor(listener: socket.socket, path: Path) -> _PlainAcceptor:
    return _PlainAcceptor(listener)


def connect(path: Path) -> socket.socket | None:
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


def remove_if_stale(path: Path) -> None:
    if not Path("/proc", path.name.partition("-")[0]).exists() and (connection := connect(path)):
        connection.close()


def listen_on_port(port: int) -> socket.socket:
    return socket.create_server(("127.0.0.1", port))


def selector() -> selectors.BaseSelector:
    return selectors.PollSelector()


def start(command: list[str], sockets: Sequence[socket.socket], place: Path, env: Mapping[str, str]) -> None:
    numbers = [each.fileno() for each in sockets]
    child = subprocess.Popen(
        [*command, *map(str, numbers)],
        env=env,
        cwd=place,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=numbers,
        start_new_session=True,
    )
    threading.Thread(target=child.wait, name="mmgp dashboard", daemon=True).start()


def inherit(arguments: Sequence[str]) -> list[socket.socket]:
    return [socket.socket(fileno=int(number)) for number in arguments]
