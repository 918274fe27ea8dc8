"""What the protocol needs of a system. The modules `posix` and `windows` each give it."""

import os
import selectors
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from mmgp import private_folder


class Door(Protocol):
    """Takes the user's own connections from a listener. It never blocks."""

    @property
    def sockets(self) -> list[socket.socket]:
        """All that it holds open. When one is readable, `admit` has work."""

    def admit(self) -> Iterator[socket.socket]:
        """Those who have come since the last call. It raises OSError if the process can open no more sockets."""


class Transport(Protocol):
    def folder(self) -> Path:
        """Where this user's sockets are. It raises OSError if anyone else could reach it."""

    def listen(self, path: Path) -> socket.socket:
        """It gets its name only once it answers, so that nobody takes it for a stale one."""

    def door(self, listener: socket.socket, path: Path) -> Door:
        """For what `listen(path)` has returned, in this process or in the one that started it."""

    def connect(self, path: Path) -> socket.socket | None:
        """None if its owner does not answer, for which it may wait. A socket whose process has gone is removed."""

    def remove_if_stale(self, path: Path) -> None:
        """For an agent's socket. It does not wait for a living agent."""

    def listen_on_port(self, port: int) -> socket.socket:
        """On 127.0.0.1, for anyone. No other socket can take its connections."""

    def selector(self) -> selectors.BaseSelector:
        """For any number of sockets. It has no descriptor for a fork to share."""

    def start(self, command: list[str], sockets: Sequence[socket.socket], place: Path, env: Mapping[str, str]) -> None:
        """Starts a process that outlives this one and its Ctrl-C. The caller may then close the sockets."""

    def inherit(self, arguments: Sequence[str]) -> list[socket.socket]:
        """That process calls it first of all, with the arguments that follow those of `command`."""


def runtime_folder(default: Path) -> Path:
    path = Path(os.environ.get("MMGP_RUNTIME_DIR") or default)
    private_folder.make(path)
    if not private_folder.is_private(path):
        raise PermissionError(f"{path} must be a folder that is yours alone. Fix it, or set MMGP_RUNTIME_DIR.")
    return path
