"""The library that becomes PyTorch's CPU allocator. Each torch release needs its own build."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_uint64, c_void_p
from enum import IntEnum
from pathlib import Path

from mmgp.errors import UnavailableError
from mmgp.native import abi
from mmgp.native.libraries import NativeLibrary, require_built_for
from mmgp.native.pytorch import Torch

ABI = 2
STATS = (
    *("enabled", "live", "cached", "peak", "released_bytes", "reserved", "cache_cap"),
    *("allocations", "hits", "fresh", "remaps", "trims", "releases", "fallbacks"),
)


class RamCause(IntEnum):
    CAP = 0
    PRESSURE = 1
    PINNING = 2
    DISABLED = 3
    FALLBACK = 4


class RamStats(ctypes.Structure):
    _fields_ = tuple((name, c_uint64) for name in STATS)


class RamNotice(ctypes.Structure):
    _fields_ = (("bytes", c_uint64), ("count", c_uint64), ("seconds_ago", c_double), ("cause", c_int32))


FUNCTIONS: abi.Signatures = {
    "mmgp_ram_abi": (c_int32,),
    "mmgp_ram_torch": (c_int32,),
    "mmgp_ram_version": (c_char_p,),
    "mmgp_ram_install": (c_char_p, c_uint64, c_int64, c_int64),
    "mmgp_ram_set_enabled": (None, c_int32),
    "mmgp_ram_release": (c_uint64,),
    "mmgp_ram_release_for_pinning": (c_uint64,),
    "mmgp_ram_reset_peak": (None,),
    "mmgp_ram_get_stats": (None, POINTER(RamStats)),
    "mmgp_ram_set_watcher": (None, c_void_p, c_void_p),
    "mmgp_ram_take_notice": (c_int32, POINTER(RamNotice)),
}


def load_ram_alloc(torch: Torch, loaded: ctypes.PyDLL | None = None) -> ctypes.CDLL:
    """Loads the library. Its calls keep the GIL, so no Python thread allocates while the allocator is swapped."""
    library = loaded or NativeLibrary("ram_alloc", torch).load(ctypes.PyDLL)
    require_built_for(torch, library, ABI, lambda: (library.mmgp_ram_abi(), library.mmgp_ram_torch()))
    abi.declare(library, FUNCTIONS)
    return library


class RamAllocator:
    """The RAM allocator's library. `install` must succeed before any other method is called."""

    def __init__(self, torch: Torch, loaded: ctypes.PyDLL | None = None) -> None:
        self._c = load_ram_alloc(torch, loaded)
        self.path = Path(self._c._name)
        self.version: str = self._c.mmgp_ram_version().decode()
        self.release_for_pinning: abi.FunctionPointer = self._c.mmgp_ram_release_for_pinning

    def install(self, min_bytes: int, cache_bytes: int | None = None, pressure_bytes: int | None = None) -> None:
        """Becomes PyTorch's CPU allocator, or changes the settings. None selects a setting's default."""
        settings = (-1 if each is None else each for each in (cache_bytes, pressure_bytes))
        if reason := self._c.mmgp_ram_install(min_bytes, *settings):
            raise UnavailableError(f"mmgp could not become PyTorch's CPU allocator: {reason.decode()}.")

    def set_enabled(self, enabled: bool) -> None:
        self._c.mmgp_ram_set_enabled(enabled)

    def release(self, is_for_pinning: bool = False) -> int:
        """Gives the cache back to the system, and returns its bytes. For pinning, it also leaves a notice."""
        return int(self._c.mmgp_ram_release_for_pinning() if is_for_pinning else self._c.mmgp_ram_release())

    def reset_peak(self) -> None:
        self._c.mmgp_ram_reset_peak()

    def stats(self) -> RamStats:
        self._c.mmgp_ram_get_stats(stats := RamStats())
        return stats

    def set_watcher(self, watcher: abi.FunctionPointer, context: c_void_p) -> None:
        self._c.mmgp_ram_set_watcher(watcher, context)

    def take_notice(self) -> RamNotice | None:
        """Returns the oldest notice that has not been taken yet."""
        notice = RamNotice()
        return notice if self._c.mmgp_ram_take_notice(notice) else None
