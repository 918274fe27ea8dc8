"""A memory system for PyTorch. Call `mmgp.install()` before the first use of CUDA.

Importing this package imports no torch and starts nothing.
"""

from mmgp import allocator
from mmgp.allocator import plain_allocations
from mmgp.startup import install

__all__ = ["allocator", "install", "plain_allocations"]
__version__ = "0.2.0"
