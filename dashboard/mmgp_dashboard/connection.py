"""The server's end of an agent's socket."""

import asyncio
import socket

from mmgp import protocol


class _Reader(asyncio.StreamReader):
    def set_exception(self, exc: BaseException) -> None:
        """An agent that leaves a request unread resets the connection. What it has said before is still wanted."""
        self.feed_eof()


class Connection:
    """Delivers all that the agent has sent, even after its process has exited."""

    def __init__(self, connected: socket.socket, reader: _Reader, transport: asyncio.BaseTransport) -> None:
        self._socket, self._reader, self._transport = connected, reader, transport

    @classmethod
    async def over(cls, connected: socket.socket) -> "Connection":
        reader = _Reader(limit=protocol.LONGEST_MESSAGE)
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: asyncio.StreamReaderProtocol(reader), sock=connected
        )
        return cls(connected, reader, transport)

    async def read_line(self) -> bytes:
        """Raises IncompleteReadError at the end, and LimitOverrunError for a line that is too long."""
        return await self._reader.readuntil()

    def send(self, request: protocol.Message) -> bool:
        """Returns False if the agent has left or is not reading.

        It bypasses the transport, which would stop reading as soon as a write had failed.
        """
        try:
            self._socket.sendall(protocol.encode(request), protocol.NO_SIGNAL)
        except OSError:
            return False
        return True

    def close(self) -> None:
        self._transport.close()
