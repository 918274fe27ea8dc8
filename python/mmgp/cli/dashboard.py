"""Show your running processes that have mmgp installed, and those that ran out of memory, in a browser."""

import argparse
import contextlib
import signal
import sys

from mmgp import dashboard
from mmgp.errors import UnavailableError

_SECONDS_BETWEEN_SIGNALS = 0.5  # On Windows, Ctrl-C does not interrupt a wait on a socket.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help=f"by default {dashboard.DEFAULT_PORT}, or any free one")
    parser.add_argument("--open", action="store_true", help="also open the page")


def execute(arguments: argparse.Namespace) -> int:
    for name in ("SIGTERM", "SIGBREAK", "SIGHUP"):  # The last comes when the terminal is closed.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda *unused: sys.exit())
    try:
        handle = dashboard.launch(arguments.port, arguments.open)
    except (UnavailableError, OSError, ValueError) as error:
        arguments.parser.exit(2, f"mmgp dashboard: {error}\n")
    with handle, contextlib.suppress(KeyboardInterrupt):
        print("Ctrl-C ends it.", flush=True)
        while not handle.has_ended(_SECONDS_BETWEEN_SIGNALS):
            pass
        arguments.parser.exit(1, "mmgp dashboard: the server has ended unexpectedly. Run the command again.\n")
    return 0
