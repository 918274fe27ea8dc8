"""A memory system for PyTorch. Call `mmgp.install()`, or set MMGP_INSTALL=1.

Importing this package imports no torch and starts nothing.
"""

from mmgp import allocator, dashboard, mapped, offload, paging, pinned, runtime
from mmgp.allocator import plain_allocations
from mmgp.allocator.moves import region, sleep, unspill, wake
from mmgp.offload import profile_type
from mmgp.startup import install

__all__ = [
    "allocator",
    "dashboard",
    "install",
    "mapped",
    "offload",
    "paging",
    "pinned",
    "plain_allocations",
    "profile_type",
    "region",
    "runtime",
    "sleep",
    "unspill",
    "wake",
]
__version__ = "0.6.0"
