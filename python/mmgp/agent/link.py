"""One dashboard's connection. It never blocks."""

import contextlib
import socket
import threading
import time

from mmgp import protocol
from mmgp.agent.translator import Translator
from mmgp.protocol import Message

_SECONDS_OF_A_STALL = 2
_MOST_DISCARDED = 1 << 17


class Link:
    """A dashboard's connection. Its methods raise OSError or ValueError when it should be closed."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.cursor = 0  # This is the dashboard's position in the event log.
        self.translator = Translator()
        self.unsent = bytearray()
        self._sending = threading.Lock()  # The exiting thread may send the farewell.
        self._unread = b""
        self._last_progress = time.monotonic()

    def send(self, message: Message) -> None:
        self.flush()
        has_stalled = time.monotonic() - self._last_progress > _SECONDS_OF_A_STALL
        if len(self.unsent) > protocol.LONGEST_MESSAGE // (4 if has_stalled else 1):
            raise ConnectionError("the reader has stalled")
        line = protocol.encode(message)
        with self._sending:
            self.unsent += line
        self.flush()

    def flush(self) -> None:
        with self._sending, contextlib.suppress(BlockingIOError):
            while self.unsent:
                del self.unsent[: self.connection.send(self.unsent, protocol.NO_SIGNAL)]
                self._last_progress = time.monotonic()

    def finish(self) -> bool:
        """Sends what it can, and returns whether closing would lose nothing more. It does not raise.

        A request that reaches a closed TCP socket destroys what is on its way, so there the reader must hang up first.
        """
        try:
            self.flush()
            if self.unsent or self.connection.family != socket.AF_INET:
                return not self.unsent
            self.connection.shutdown(socket.SHUT_WR)
            return not self.connection.recv(_MOST_DISCARDED)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def close(self) -> None:
        """Discards unread requests and closes. They would make TCP reset the connection, and lose the last messages."""
        with contextlib.suppress(OSError):
            self.connection.recv(_MOST_DISCARDED)
        self.connection.close()

    def receive(self) -> list[Message]:
        try:
            data = self.connection.recv(protocol.LONGEST_REQUEST)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionError("the reader has left")
        *lines, self._unread = (self._unread + data).split(b"\n")
        if any(len(line) > protocol.LONGEST_REQUEST for line in (*lines, self._unread)):
            raise ValueError(f"a request is longer than {protocol.LONGEST_REQUEST} bytes")
        return [protocol.decode(line) for line in lines]
