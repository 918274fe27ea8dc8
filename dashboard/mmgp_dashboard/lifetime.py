"""The server lives while anyone holds a lease, and for a while after a holder has crashed."""

import asyncio
import contextlib
import os
import socket
import sys
import time
from pathlib import Path

from mmgp.protocol import files, leases
from mmgp.protocol.transport import Acceptor

_POLL_SECONDS = 0.1


class Lifetime:
    def __init__(self, path: Path, acceptor: Acceptor, starter: socket.socket, url: str) -> None:
        starter.setblocking(False)
        self._path, self._acceptor, self._starter, self._url = path, acceptor, starter, url
        self._leases = [starter]
        self._stay_until = 0.0
        # These leases have ended. The last ones are closed only by the process's exit.
        self._left: list[socket.socket] = []

    @property
    def ends_at(self) -> float | None:
        """The time at which the server will end, or None while someone holds a lease."""
        return None if self._leases else self._stay_until

    async def run(self) -> None:
        """Returns when the server is to end."""
        while True:
            self._admit()
            self._left += [lease for lease in list(self._leases) if self._has_left(lease)]
            if self._leases or time.time() < self._stay_until:
                while self._left:
                    self._left.pop().close()
            elif self._stop_accepting():
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _admit(self) -> None:
        for lease in self._acceptor.admit():
            lease.setblocking(False)
            self._leases.append(lease)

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
            # stderr is shared with the parent process, and a reader of that pipe waits until every writer has closed
            # it.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        return True

    def _stop_accepting(self) -> bool:
        """Removes the server's files, unless a client is joining. Returns whether it did.

        A client that holds the lock may be waiting to be accepted, so this must not wait for the lock.
        """
        with contextlib.suppress(TimeoutError), leases.lock(self._path.parent, waits=False):
            self._admit()
            if not self._leases:
                files.remove(self._path)
                files.remove(self._path.with_suffix(leases.URL))
                return True
        return False
