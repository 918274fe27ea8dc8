"""What the protocol needs of a system. The modules `posix` and `windows` each give it."""

import os
import selectors
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from mmgp import private_folder


class Acceptor(Protocol):
    """Accepts the user's own connections from a listener. It never blocks."""

    @property
    def sockets(self) -> list[socket.socket]:
        """The sockets that it holds open. When one is readable, `admit` has work."""

    def admit(self) -> Iterator[socket.socket]:
        """Yields the new connections. Raises OSError if the process can open no more sockets."""


class Transport(Protocol):
    def folder(self) -> Path:
        """Returns the folder for this user's sockets. Raises OSError if anyone else could reach it."""

    def listen(self, path: Path) -> socket.socket:
        """Opens a listener. Its file appears only once it is listening, so that nobody takes it for a stale one."""

    def acceptor(self, listener: socket.socket, path: Path) -> Acceptor:
        """Wraps the result of `listen(path)`, which was called in this process or in its parent."""

    def connect(self, path: Path) -> socket.socket | None:
        """Connects, which may block. Returns None if the owner does not answer, and removes a dead process's socket."""

    def remove_if_stale(self, path: Path) -> None:
        """Removes an agent's socket if its process has gone. It does not wait for a living agent."""

    def listen_on_port(self, port: int) -> socket.socket:
        """Listens on 127.0.0.1 for any user. No other socket can take its connections."""

    def selector(self) -> selectors.BaseSelector:
        """Returns a selector for any number of sockets, with no descriptor that a fork would share."""

    def start(self, command: list[str], sockets: Sequence[socket.socket], place: Path, env: Mapping[str, str]) -> None:
        """Starts a process that outlives this one and its Ctrl-C. The caller may then close the sockets."""

    def inherit(self, arguments: Sequence[str]) -> list[socket.socket]:
        """Returns the sockets in the process that `start` began. Call it first, with the arguments after `command`."""


def runtime_folder(default: Path) -> Path:
    path = Path(os.environ.get("MMGP_RUNTIME_DIR") or default)
    private_folder.make(path)
    if not private_folder.is_private(path):
        raise PermissionError(f"{path} must be a folder that is yours alone. Fix it, or set MMGP_RUNTIME_DIR.")
    return path
