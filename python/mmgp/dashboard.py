"""Starts the dashboard's server, a separate process that ends when its last user has left."""

import atexit
import contextlib
import errno
import importlib.util
import os
import secrets
import socket
import sys
import threading
from pathlib import Path

from mmgp import agent, protocol
from mmgp.agent import ending
from mmgp.errors import UnavailableError
from mmgp.protocol import files, leases

DEFAULT_PORT = 8742
_NEEDS = {
    "fastapi": "fastapi",
    "uvicorn": "uvicorn",
    "pydantic": "pydantic",
    "plotly": "plotly",
    "prometheus_client": "prometheus-client",
}
_SECONDS_TO_STOP = 15

_open: list["Dashboard"] = []


class Dashboard:
    """A claim on the server. It ends with `stop`, at the end of a `with` block, or with the process."""

    def __init__(self, url: str, lease: socket.socket) -> None:
        self.url = url
        self._lease = lease
        _open.append(self)

    def stop(self) -> None:
        """Gives up this claim. If nobody else uses the server, its port is free when this returns."""
        if self._leave(leases.BYE):
            with contextlib.suppress(OSError):
                self._lease.settimeout(_SECONDS_TO_STOP)
                self._lease.recv(1)
            self._lease.close()

    def has_ended(self, seconds: float = 0) -> bool:
        """Waits up to `seconds` for the server to end, and returns whether it has, or this claim was given up."""
        if self not in _open:
            return True
        self._lease.settimeout(seconds)
        try:
            return not self._lease.recv(1, socket.MSG_PEEK)
        except (TimeoutError, BlockingIOError):
            return False
        except OSError:
            return True

    def __enter__(self) -> "Dashboard":
        return self

    def __exit__(self, kind: type[BaseException] | None, *unused: object) -> None:
        if kind is not None and issubclass(kind, Exception) and self._leave(leases.CRASH):
            print(leases.stay_notice(self.url), file=sys.stderr)
            self._lease.close()
        self.stop()

    def __repr__(self) -> str:
        return f"mmgp dashboard at {self.url}"

    def _leave(self, word: bytes) -> bool:
        if self not in _open:
            return False
        _open.remove(self)
        with contextlib.suppress(OSError):
            self._lease.send(word, protocol.NO_SIGNAL)
        return True


def serve(port: int | None = None, open_browser: bool = False) -> Dashboard:
    """Shows this process, and the user's others that have mmgp installed, in a page on this machine. It prints the URL.

    A dashboard that is running is reused. Otherwise it takes a fixed port, or any if that one is taken.
    """
    handle = launch(port, open_browser)
    try:
        agent.start()
    except BaseException:
        handle.stop()
        raise
    return handle


def launch(port: int | None, open_browser: bool) -> Dashboard:
    """Works like `serve`, but does not show this process."""
    if port is not None and (isinstance(port, bool) or not isinstance(port, int) or not 0 <= port <= 65535):
        raise ValueError(f"port must be a number from 0 to 65535, or None, not {port!r}")
    place = protocol.folder()
    with leases.lock(place):
        handle = _join(place, port) or _start(place, port)
    print(handle, flush=True)
    if open_browser:
        import webbrowser

        threading.Thread(target=webbrowser.open, args=(handle.url,), daemon=True).start()
    return handle


def find_server() -> Path:
    """Returns the folder of the server's package. Raises UnavailableError if it or a dependency is not installed."""
    if missing := [package for module, package in _NEEDS.items() if importlib.util.find_spec(module) is None]:
        raise UnavailableError(f"The dashboard needs more packages. Run: pip install {' '.join(missing)}")
    spec = importlib.util.find_spec("mmgp_dashboard")
    if spec is None or spec.origin is None:
        raise UnavailableError("The package mmgp_dashboard is missing. Reinstall mmgp from its repository.")
    return Path(spec.origin).parent


def _join(place: Path, port: int | None) -> Dashboard | None:
    """Joins a running server. The newest is tried first, so only one rank waits for one that no longer answers."""
    for path in sorted(place.glob(f"{'*' if port is None else port}{leases.SOCKET}"), key=_made_at, reverse=True):
        if lease := protocol.connect(path):
            return Dashboard(path.with_suffix(leases.URL).read_text(encoding="ascii"), lease)
        if not path.exists():
            files.remove(path.with_suffix(leases.URL))
    return None


def _made_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _start(place: Path, port: int | None) -> Dashboard:
    """Starts a server. Its sockets are opened here, so the URL is known at once and early requests are queued."""
    server_folder = find_server()
    with _bind(port) as web:
        path = place / f"{web.getsockname()[1]}{leases.SOCKET}"
        url = f"http://127.0.0.1:{web.getsockname()[1]}/?token={secrets.token_urlsafe(24)}"
        path.with_suffix(leases.URL).touch(0o600)
        path.with_suffix(leases.URL).write_text(url, encoding="ascii")
        folders: list[str | Path] = [server_folder.parent, Path(__file__).parents[1], *filter(None, sys.path)]
        env = {**os.environ, "OTEL_SDK_DISABLED": "true", "PYTHONPATH": os.pathsep.join(_packages_only(folders))}
        command = [sys.executable, "-m", "mmgp_dashboard", str(path)]
        # A socket pair is used because `connect` might block until the server runs.
        lease, servers_end = socket.socketpair()
        try:
            with servers_end, protocol.listen(path) as listener:
                protocol.TRANSPORT.start(command, (web, listener, servers_end), place, env)
        except BaseException:
            lease.close()
            files.remove(path)
            files.remove(path.with_suffix(leases.URL))
            raise
    return Dashboard(url, lease)


def _packages_only(folders: list[str | Path]) -> list[str]:
    """Leaves out the script's own folder, where a file might shadow a module that the server imports."""
    ours = ("mmgp", "mmgp_dashboard", *_NEEDS)
    useful = (
        os.path.abspath(each) for each in folders if any(Path(each, name, "__init__.py").exists() for name in ours)
    )
    return list(dict.fromkeys(useful))


def _bind(port: int | None) -> socket.socket:
    try:
        return protocol.TRANSPORT.listen_on_port(DEFAULT_PORT if port is None else port)
    except OSError as error:
        if port is None:
            return protocol.TRANSPORT.listen_on_port(0)
        reason = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        raise OSError(error.errno, f"Port {port} {reason}. Give another, or none to take a free one.") from None


def _at_exit() -> None:
    has_crashed = isinstance(ending.uncaught_exception(), Exception)
    if has_crashed and _open:
        print(leases.stay_notice(_open[0].url), file=sys.stderr)
    for handle in list(_open):
        handle._leave(leases.CRASH if has_crashed else leases.BYE)
        handle._lease.close()


def _after_fork() -> None:
    while _open:
        _open.pop()._lease.close()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
