"""Windows neither removes nor replaces a file that is open. A reader, or a virus scanner, holds one only briefly."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

_PAUSES = (0.002, 0.01, 0.05, 0.2)  # In seconds.


def remove(path: Path) -> None:
    """One that stays open is left for whoever tidies next."""
    with contextlib.suppress(PermissionError):
        _patiently(lambda: path.unlink(missing_ok=True))


def replace(draft: Path, path: Path) -> None:
    _patiently(lambda: draft.replace(path))


def _patiently(action: Callable[[], object]) -> None:
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            action()
            return
        time.sleep(pause)
    action()
