"""A private socket made of a loopback port, which anyone can reach, and a file that names the port and a secret.

The caller sends a random number with a signature, and the listener answers with another signature of that number.
The secret is never sent. A stranger can hear a call only once the listener has gone, and with it the secret's worth.
"""

import contextlib
import hmac
import json
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mmgp.protocol import files

_HOST = "127.0.0.1"
_SIZE = 32  # This is the size in bytes of a secret, of a random number and of a signature.
_MOST_CALLERS = 64
_CALLERS_AT_ONCE = 16
_SECONDS_FOR_A_CALL = 10
_SECONDS_FOR_AN_ANSWER = 60  # A server may still be importing its packages, and a job may be holding the GIL.


def listen_on_port(port: int) -> socket.socket:
    listener = _bound(port)
    listener.listen()
    return listener


def listen(path: Path) -> socket.socket:
    listener, draft = listen_on_port(0), path.with_suffix(".new")
    try:
        address = {"port": listener.getsockname()[1], "secret": secrets.token_hex(_SIZE)}
        draft.touch(0o600)
        draft.write_text(json.dumps(address), encoding="ascii")
        files.replace(draft, path)
    except OSError:
        listener.close()
        files.remove(draft)
        raise
    return listener


@dataclass
class _Call:
    deadline: float
    heard: bytes = b""


class _AuthenticatingAcceptor:
    """Holds connections until they authenticate. The oldest is dropped first, so silent ones cannot block others."""

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        listener.setblocking(False)
        self._listener, self._secret = listener, secret
        self._calls: dict[socket.socket, _Call] = {}

    @property
    def sockets(self) -> list[socket.socket]:
        return [self._listener, *self._calls]

    def admit(self) -> Iterator[socket.socket]:
        yield from filter(self._is_proven, list(self._calls))
        for _ in range(_CALLERS_AT_ONCE):
            try:
                caller = self._listener.accept()[0]
            except BlockingIOError:
                return
            except ConnectionError:  # The client has given up.
                continue
            if len(self._calls) >= _MOST_CALLERS:
                self._turn_away(next(iter(self._calls)))
            caller.setblocking(False)
            self._calls[caller] = _Call(time.monotonic() + _SECONDS_FOR_A_CALL)
            if self._is_proven(caller):
                yield caller

    def _is_proven(self, caller: socket.socket) -> bool:
        call = self._calls[caller]
        try:
            more = caller.recv(2 * _SIZE - len(call.heard))
            call.heard += more
            number, signature = call.heard[:_SIZE], call.heard[_SIZE:]
            if hmac.compare_digest(signature, _sign(self._secret, b"call", number)):
                caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                caller.sendall(_sign(self._secret, b"answer", number))  # A new socket's buffer has room for it.
                del self._calls[caller]
                return True
            has_failed = not more or len(signature) == _SIZE
        except OSError as error:
            has_failed = not isinstance(error, BlockingIOError)
        if has_failed or time.monotonic() > call.deadline:
            self._turn_away(caller)
        return False

    def _turn_away(self, caller: socket.socket) -> None:
        del self._calls[caller]
        caller.close()


def acceptor(listener: socket.socket, path: Path) -> _AuthenticatingAcceptor:
    return _AuthenticatingAcceptor(listener, _read(path)[1])


def connect(path: Path) -> socket.socket | None:
    """Connects and authenticates. If there is no answer, the file is left in place, because its owner may be busy."""
    if (address := _address_in_use(path)) is None:
        return None
    (port, secret), number = address, secrets.token_bytes(_SIZE)
    connection, answer, is_refused = socket.socket(), b"", False
    try:
        deadline = time.monotonic() + _SECONDS_FOR_AN_ANSWER
        connection.settimeout(_SECONDS_FOR_AN_ANSWER)
        connection.connect((_HOST, port))
        connection.sendall(number + _sign(secret, b"call", number))
        while len(answer) < _SIZE and (more := connection.recv(_SIZE - len(answer))):
            answer += more
            connection.settimeout(max(deadline - time.monotonic(), 0))
    except OSError as error:
        is_refused = isinstance(error, ConnectionRefusedError)
    expected = _sign(secret, b"answer", number)
    if hmac.compare_digest(answer, expected):
        connection.settimeout(1)
        return connection
    connection.close()
    if is_refused:
        remove_if_stale(path)  # Windows also refuses when a living listener's queue is full.
    elif not expected.startswith(answer):
        files.remove(path)
    return None


def remove_if_stale(path: Path) -> None:
    _address_in_use(path)


def _address_in_use(path: Path) -> tuple[int, bytes] | None:
    """Returns the file's port and secret, or None if the port has no listener.

    It tries to bind the port, which tells at once, whereas Windows takes 2 s to refuse a connection.
    """
    try:
        port, secret = _read(path)
    except OSError:
        return None
    except (ValueError, KeyError, TypeError):
        # A file is complete before it gets its name, so a malformed one has no owner.
        files.remove(path)
        return None
    with contextlib.suppress(OSError), _bound(port):
        files.remove(path)
        return None
    return port, secret


def _read(path: Path) -> tuple[int, bytes]:
    address = json.loads(path.read_bytes())
    port, secret = address["port"], bytes.fromhex(address["secret"])
    if not isinstance(port, int) or not 0 < port < 1 << 16 or len(secret) != _SIZE:
        raise ValueError(f"{path} names no port and secret")
    return port, secret


def _bound(port: int) -> socket.socket:
    holder = socket.socket()
    try:
        if sys.platform == "win32":
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        holder.bind((_HOST, port))
    except OSError:
        holder.close()
        raise
    return holder


def _sign(secret: bytes, role: bytes, number: bytes) -> bytes:
    return hmac.digest(secret, role + number, "sha256")
