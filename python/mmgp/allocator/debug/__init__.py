"""The VRAM debug mode: who holds what at each phase's peak, at a failure, and now."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from mmgp._install.installation import INSTALLATION
from mmgp._reports import modes, reports
from mmgp._telemetry.census import CENSUS
from mmgp._telemetry.names import NAMES
from mmgp._telemetry.recorder import RAM, VRAM

if TYPE_CHECKING:
    from torch import nn

__all__ = ["mark", "name_models", "report", "reset", "start", "stop", "tag"]


def start(min_mb: float = 16) -> None:
    """Begins afresh, and lists each allocation from `min_mb` up by origin. A second call changes only that size."""
    modes.start(VRAM, min_mb)
    if INSTALLATION.core is not None:
        VRAM.watch(INSTALLATION.core)
    elif VRAM.core is None:
        warnings.warn(
            "The debug mode sees no tensor until mmgp's VRAM allocator is installed.", RuntimeWarning, stacklevel=2
        )


def stop() -> None:
    """Stops recording. Later reports describe this moment, until the next `start` or `reset`."""
    modes.stop(VRAM)


def reset() -> None:
    """Forgets the peaks, failures, totals and events so far. What is live stays known."""
    modes.reset(VRAM)


def mark(name: str) -> None:
    """Begins a phase."""
    modes.mark(VRAM, name)


def report(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Writes the report as JSON, and as Markdown beside it, and returns it."""
    return reports.write(VRAM, path)


@contextmanager
def tag(name: str) -> Iterator[None]:
    """Tags this thread's allocations, in VRAM and in RAM, with the name. Tags nest."""
    modes.check_name("a tag", name)
    ledger = VRAM.ledger or RAM.ledger
    if ledger is None:
        yield
        return
    outer = ledger.swap_tag(0)
    try:
        ledger.swap_tag(NAMES.tag_within(outer, name))
        yield
    finally:
        ledger.swap_tag(outer)


def name_models(models: Mapping[str, "nn.Module"]) -> None:
    """Names models for the reports, which otherwise show their classes. It keeps no model alive."""
    if not isinstance(models, Mapping) or not all(hasattr(each, "named_modules") for each in models.values()):
        raise TypeError("models must be a dict from names to modules")
    NAMES.name_models({modes.check_name("a model", name): model for name, model in models.items()})
    CENSUS.take(searches=False)
