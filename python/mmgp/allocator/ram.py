"""The RAM allocator: large CPU tensors get pages of their own, which are reused and really go back to the system."""

from typing import TYPE_CHECKING

from mmgp._install import ram as _ram
from mmgp._install.ram import describe, install, release, reset_peak, set_enabled, stats
from mmgp.native.ram_alloc import STATS

__all__ = ["STATS", "active", "describe", "install", "release", "reset_peak", "set_enabled", "stats"]

if TYPE_CHECKING:
    active: bool
else:

    def __getattr__(name: str) -> bool:
        if name == "active":
            return _ram.is_installed()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
