"""Libraries that need PyTorch's own allocator behind graphs and MemPools."""

import ctypes
import os
import sys

from mmgp import notes, variables


def leaves_pools_to_pytorch() -> bool:
    """Returns whether PyTorch's allocator must go on serving CUDA graphs and MemPools.

    A preloaded torch_memory_saver can pause only the pool memory that it has seen cudaMalloc allocate.
    """
    chosen = variables.read(variables.POOLS, parse_pools)
    has_saver = sys.platform != "win32" and hasattr(ctypes.CDLL(None), "tms_get_interesting_region")
    if has_saver and (chosen == "mmgp" or os.environ.get("TMS_INIT_ENABLE", "0").lower() in ("1", "true")):
        notes.tell(
            "torch_memory_saver cannot pause tensors that come from mmgp, so with TMS_INIT_ENABLE or MMGP_POOLS=mmgp "
            "its pause() frees less than it should. Use its region(), or mmgp.region() and mmgp.sleep()."
        )
    return chosen == "pytorch" or (has_saver and chosen is None)


def parse_pools(text: str) -> str:
    if text not in ("mmgp", "pytorch"):
        raise ValueError(f'{text!r} is neither "mmgp" nor "pytorch"')
    return text


def have_captures() -> bool:
    """Returns whether the user has said that another library captures CUDA graphs on streams unknown to PyTorch."""
    return bool(variables.read(variables.FOREIGN_CAPTURES, variables.parse_flag))
