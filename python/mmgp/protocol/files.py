"""Removes and replaces files with retries, as Windows refuses while a reader or a virus scanner has one open."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

_PAUSES = (0.002, 0.01, 0.05, 0.2)  # The pauses are in seconds.


def remove(path: Path) -> None:
    """Removes a file. One that stays open is left for the next clean-up."""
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
