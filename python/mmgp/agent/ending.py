"""Tells, while the process exits, whether it has failed."""

import functools
import sys
import threading
import time
import traceback
from typing import NoReturn

from mmgp._telemetry.event_format import clean

_SECONDS_TO_EXIT = 30  # A call of `sys.exit` that is older than this must have been caught.


class Ending:
    def __init__(self) -> None:
        self._exit = (0.0, "")
        self._is_watching = False

    def watch(self) -> None:
        """Wraps `sys.exit`, through which launchers report errors. Python tells no exit handler of the status."""
        if self._is_watching:
            return
        self._is_watching, real_exit = True, sys.exit

        @functools.wraps(real_exit)
        def noting_exit(status: str | int | None = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                self._exit = (time.monotonic(), _describe_exit(status, sys.exc_info()[1]))
            real_exit(status)

        sys.exit = noting_exit

    def error(self) -> str:
        """Returns why the process is failing, or nothing. The exiting thread must call it."""
        in_flight = sys.exc_info()[1]  # multiprocessing runs a worker's exit handlers while its exception passes.
        if isinstance(in_flight, SystemExit):
            return _describe_exit(in_flight.code, in_flight.__context__)
        if error := in_flight or uncaught_exception():
            return _describe(error)
        when, text = self._exit
        return text if time.monotonic() - when < _SECONDS_TO_EXIT else ""


def uncaught_exception() -> BaseException | None:
    """Returns the exception that the process is exiting of. An interactive one goes on after its exceptions."""
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    return None if is_interactive else getattr(sys, "last_value", None)


def _describe_exit(status: object, handled: BaseException | None) -> str:
    if status is None or (isinstance(status, int) and status == 0):
        return ""
    is_cause = handled is not None and not isinstance(handled, SystemExit)
    return _describe(handled if handled and is_cause else SystemExit(status))


def _describe(error: BaseException) -> str:
    """A syntax error's place comes before its name, and is indented. Notes come after it."""
    lines = traceback.format_exception_only(error)
    text = next((line for line in lines if not line.startswith(" ")), type(error).__name__).strip()
    return (short := clean(text)) + "…" * (len(short) < len(text))


ENDING = Ending()
