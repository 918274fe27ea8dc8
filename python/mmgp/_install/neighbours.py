"""Libraries that need PyTorch's own allocator behind graphs and MemPools."""

import ctypes
import os
import sys

from mmgp import notes, variables


def leaves_pools_to_pytorch() -> bool:
    """torch_memory_saver, when it is preloaded, pauses what it has seen cudaMalloc allocate for a pool."""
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
    """Whether the user says that another library captures CUDA graphs on streams that PyTorch does not know."""
    return bool(variables.read(variables.FOREIGN_CAPTURES, variables.parse_flag))
