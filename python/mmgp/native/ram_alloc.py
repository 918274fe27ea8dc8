"""The library that becomes PyTorch's CPU allocator. Each torch release needs its own build."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_uint64, c_void_p

from mmgp.native.libraries import Wanted, require_built_for
from mmgp.native.pytorch import Torch

ABI = 2
CAP, PRESSURE, PINNING, DISABLED, FALLBACK = range(5)
STATS = (
    *("enabled", "live", "cached", "peak", "released_bytes", "reserved", "cache_cap"),
    *("allocations", "hits", "fresh", "remaps", "trims", "releases", "fallbacks"),
)


class RamStats(ctypes.Structure):
    _fields_ = tuple((name, c_uint64) for name in STATS)


class RamNotice(ctypes.Structure):
    _fields_ = (("bytes", c_uint64), ("count", c_uint64), ("seconds_ago", c_double), ("cause", c_int32))


_FUNCTIONS = {  # The result, and then the parameters.
    "mmgp_ram_version": (c_char_p,),
    "mmgp_ram_install": (c_char_p, c_uint64, c_int64, c_int64),
    "mmgp_ram_set_enabled": (None, c_int32),
    "mmgp_ram_release": (c_uint64,),
    "mmgp_ram_reset_peak": (None,),
    "mmgp_ram_get_stats": (None, POINTER(RamStats)),
    "mmgp_ram_set_watcher": (None, c_void_p, c_void_p),
    "mmgp_ram_take_notice": (c_int32, POINTER(RamNotice)),
}


def load_ram_alloc(torch: Torch) -> ctypes.CDLL:
    """Its calls keep the GIL, so that no thread of Python's is allocating while the allocator is swapped."""
    return declare(Wanted("ram_alloc", torch).load(ctypes.PyDLL), torch)


def declare(library: ctypes.CDLL, torch: Torch) -> ctypes.CDLL:
    require_built_for(torch, library, "mmgp_ram", ABI)
    for name, (result, *parameters) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library
