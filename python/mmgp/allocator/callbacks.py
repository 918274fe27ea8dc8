"""What Python must see to when the allocator calls it."""

import _thread
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS_TO_RETURN = 0.05  # A Ctrl-C is raised again once the thread has left the allocator.


@contextmanager
def contained(what: str) -> Iterator[None]:
    """No exception can pass through the allocator, and none may be lost."""
    try:
        yield
    except KeyboardInterrupt:
        threading.Timer(_SECONDS_TO_RETURN, _thread.interrupt_main).start()
    except BaseException:
        warn(f"{what} failed:\n{traceback.format_exc()}")


def warn(text: str) -> None:
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # Warnings are errors in this process.
        traceback.print_exc()
