"""Show your running processes that have mmgp installed, and those that ran out of memory, in a browser."""

import argparse
import contextlib
import signal
import sys
import time

from mmgp import dashboard
from mmgp.errors import UnavailableError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help=f"by default {dashboard.DEFAULT_PORT}, or any free one")
    parser.add_argument("--open", action="store_true", help="also open the page")


def execute(arguments: argparse.Namespace) -> int:
    for number in (signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM)):
        signal.signal(number, lambda *unused: sys.exit())
    try:
        handle = dashboard.launch(arguments.port, arguments.open)
    except (UnavailableError, OSError, ValueError) as error:
        arguments.parser.exit(2, f"mmgp dashboard: {error}\n")
    with handle, contextlib.suppress(KeyboardInterrupt):
        print("Ctrl-C ends it.", flush=True)
        while True:
            time.sleep(60)
    return 0
