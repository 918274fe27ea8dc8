"""Tells, while the process exits, whether it has failed."""

import functools
import math
import sys
import threading
import time
import traceback
from _sitebuiltins import Quitter
from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

from mmgp._telemetry.event_format import clean

_SECONDS_TO_EXIT = 30  # A `SystemExit` that is older than this must have been caught.
_Exit = TypeVar("_Exit", bound=Callable[..., NoReturn])


class Ending:
    def __init__(self) -> None:
        self._exit = (0.0, "")  # These are the time until which an exit counts, and its error.
        self._is_watching = False

    def watch(self) -> None:
        """Wraps `sys.exit`, `exit` and `quit`, because Python tells no exit handler of the status."""
        if self._is_watching:
            return
        self._is_watching = True
        sys.exit = self._noting(sys.exit)
        Quitter.__call__ = self._noting(Quitter.__call__)  # type: ignore[method-assign]

    def settle(self, leaving: SystemExit) -> None:
        """Notes an exit that has left the program, so that nothing can catch it."""
        self._exit = (math.inf, _describe_exit(leaving))

    def forget(self) -> None:
        """Drops the noted exit, which the program has caught."""
        self._exit = (0.0, "")

    def error(self) -> str:
        """Returns why the process is failing, or nothing. The exiting thread must call it."""
        in_flight = sys.exc_info()[1]  # multiprocessing runs a worker's exit handlers while its exception passes.
        if isinstance(in_flight, SystemExit):
            return _describe_exit(in_flight)
        if error := in_flight or uncaught_exception():
            return _describe(error)
        until, text = self._exit
        return text if time.monotonic() < until else ""

    def _noting(self, real_exit: _Exit) -> _Exit:
        @functools.wraps(real_exit)
        def noting_exit(*arguments: object, **keywords: object) -> NoReturn:
            try:
                real_exit(*arguments, **keywords)
            except SystemExit as leaving:
                if threading.current_thread() is threading.main_thread():
                    self._exit = (time.monotonic() + _SECONDS_TO_EXIT, _describe_exit(leaving))
                raise

        return cast(_Exit, noting_exit)


def uncaught_exception() -> BaseException | None:
    """Returns the exception that the process is exiting of. An interactive one goes on after its exceptions."""
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    return None if is_interactive else getattr(sys, "last_value", None)


def _describe_exit(leaving: SystemExit) -> str:
    status, handled = leaving.code, leaving.__context__
    if status is None or (isinstance(status, int) and status == 0):
        return ""
    is_cause = handled is not None and not isinstance(handled, SystemExit)
    return _describe(handled if handled and is_cause else leaving)


def _describe(error: BaseException) -> str:
    """A syntax error's place comes before its name, and is indented. Notes come after it."""
    lines = traceback.format_exception_only(error)
    text = next((line for line in lines if not line.startswith(" ")), type(error).__name__).strip()
    return (short := clean(text)) + "…" * (len(short) < len(text))


ENDING = Ending()
