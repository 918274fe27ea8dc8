"""A memory system for PyTorch. Call `mmgp.install()` before the first use of CUDA.

Importing this package imports no torch and starts nothing.
"""

from mmgp import allocator, mapped, pinned, runtime
from mmgp.allocator import plain_allocations
from mmgp.allocator.moves import region, sleep, unspill, wake
from mmgp.startup import install

__all__ = [
    "allocator",
    "install",
    "mapped",
    "pinned",
    "plain_allocations",
    "region",
    "runtime",
    "sleep",
    "unspill",
    "wake",
]
__version__ = "0.3.0"
