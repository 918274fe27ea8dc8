"""The library that lets the plug-in raise torch.OutOfMemoryError. Each torch release needs its own build."""

import ctypes

from mmgp.native.libraries import Wanted, require_built_for
from mmgp.native.pytorch import Torch

ABI = 2


def load_oom_error(torch: Torch, loaded: ctypes.CDLL | None = None) -> ctypes.CDLL:
    library = loaded or Wanted("oom_error", torch).load()
    require_built_for(torch, library, "mmgp_oom_error", ABI)
    return library
