"""The RAM debug mode: who holds the large CPU tensors, and where the rest of the process's RAM is."""

import gc
import os
import warnings
from typing import Any

from mmgp._install import ram
from mmgp._reports import modes, reports
from mmgp._telemetry.recorder import RAM
from mmgp.allocator import events
from mmgp.errors import UnavailableError

__all__ = ["counters", "mark", "report", "reset", "start", "stop"]


def start(min_mb: float = 16) -> None:
    """Works like `debug.start`, for the tensors of the RAM allocator, which it installs if needed."""
    modes.start(RAM, min_mb)
    try:
        if not ram.is_installed():
            ram.install()
        ram.record_origins()
    except UnavailableError as reason:
        warnings.warn(f"The RAM debug mode sees no tensor. {reason}", RuntimeWarning, stacklevel=2)


def stop() -> None:
    modes.stop(RAM)


def reset() -> None:
    modes.reset(RAM)


def mark(name: str) -> None:
    """Begins a phase."""
    modes.mark(RAM, name)


def report(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Works like `debug.report`, and adds the process's RAM and the models that are still alive after a release."""
    if events.releases:
        gc.collect()  # A model that only waits for the collector is no leak.
    return reports.write(RAM, path)


def counters() -> dict[str, int]:
    """Returns the process's `private` and `resident` bytes."""
    return {name.removeprefix("ram_"): nbytes for name, nbytes in events.process_ram().items()}
