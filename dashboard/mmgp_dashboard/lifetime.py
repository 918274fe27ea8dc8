"""The server lives while anyone holds a lease, and for a while after a holder has crashed."""

import asyncio
import contextlib
import os
import socket
import sys
import time
from pathlib import Path

from mmgp.protocol import leases

_SECONDS_BETWEEN_LOOKS = 0.1


class Lifetime:
    def __init__(self, path: Path, door: socket.socket, url: str) -> None:
        door.setblocking(False)
        self._path, self._door, self._url = path, door, url
        self._leases: list[socket.socket] = []
        self._starter: socket.socket | None = None
        self._stay_until = 0.0
        self._last: list[socket.socket] = []  # They close with the process.

    @property
    def ends_at(self) -> float | None:
        """None while it has a holder."""
        return None if self._leases else self._stay_until

    async def run(self) -> None:
        """Returns when the server is to end."""
        while True:
            self._admit()
            left = [lease for lease in list(self._leases) if self._has_left(lease)]
            if not self._leases and time.time() >= self._stay_until and self._close_the_door():
                self._last = left
                return
            for lease in left:
                lease.close()
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    def _admit(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                lease = self._door.accept()[0]
                lease.setblocking(False)
                self._leases.append(lease)
                self._starter = self._starter or lease

    def _has_left(self, lease: socket.socket) -> bool:
        try:
            word = lease.recv(1)
        except BlockingIOError:
            return False
        except OSError:
            word = b""
        self._leases.remove(lease)
        if word != leases.BYE:
            self._stay_until = time.time() + leases.seconds_after_a_crash()
        if lease is self._starter:
            with contextlib.suppress(OSError):
                if not word:
                    print(leases.stay_notice(self._url), file=sys.stderr, flush=True)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # It is the starter's, and whoever reads it waits for its end.
        return True

    def _close_the_door(self) -> bool:
        """False if someone has just come in."""
        with leases.lock(self._path.parent):
            self._admit()
            if not self._leases:
                self._path.unlink(missing_ok=True)
                self._path.with_suffix(leases.URL).unlink(missing_ok=True)
        return not self._leases
