"""Handles exceptions in the Python functions that the allocator calls. None can cross C, and none may be lost."""

import ctypes
import functools
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_SECONDS_TO_RETURN = 0.05
_POSTPONED = "_mmgp_postponed"


@contextmanager
def contained(what: str) -> Iterator[None]:
    """Turns an error into a warning. An exception from a signal is instead raised after the allocator has returned."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or hasattr(error, _POSTPONED) or _comes_from_a_handler(error):
            _raise_later(error)
        else:
            warn(f"{what} failed:\n{traceback.format_exc()}")


@contextmanager
def ignored() -> Iterator[None]:
    """Drops an error, unless it comes from a signal."""
    try:
        yield
    except Exception as error:
        if hasattr(error, _POSTPONED) or _comes_from_a_handler(error):
            raise


def guard_entry(function: Callable[..., object]) -> None:
    """Keeps the exception of a signal handler that runs as `function` starts, before any `try` in it.

    That happens when a signal arrives during the allocation. ctypes passes the exception to sys.unraisablehook, which
    would otherwise drop it.
    """
    previous = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        frames = unraisable.exc_traceback
        if frames is not None and frames.tb_frame.f_code is function.__code__:
            _raise_later(unraisable.exc_value)
        else:
            previous(unraisable)

    sys.unraisablehook = hook


def warn(text: str) -> None:
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # Warnings are errors in this process.
        traceback.print_exc()


def _comes_from_a_handler(error: BaseException) -> bool:
    handlers: list[Any] = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [each.func if isinstance(each, functools.partial) else each for each in handlers if callable(each)]
    codes = [getattr(form, "__code__", None) for each in functions for form in (each, type(each).__call__)]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _raise_later(error: BaseException) -> None:
    """Raises the error in the main thread shortly. Python accepts only a class, so it gets one that returns `error`."""
    vars(error)[_POSTPONED] = True  # The mark is needed because the error may be raised inside the next callback.
    carrier = type(type(error).__name__, (type(error),), {"__new__": lambda *_: error})
    arguments = (ctypes.c_ulong(threading.main_thread().ident or 0), ctypes.py_object(carrier))
    threading.Timer(_SECONDS_TO_RETURN, ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments).start()
