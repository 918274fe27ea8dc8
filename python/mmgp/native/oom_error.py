"""The library that lets the plug-in raise torch.OutOfMemoryError. Each torch release needs its own build."""

import ctypes
from pathlib import Path

from mmgp.errors import UnavailableError
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import open_library

ABI = 1
OOM_ERROR_TORCH_VERSIONS = ((2, 3), (2, 14))


def build_oom_error(torch: Torch, force: bool = False) -> Path:
    return torch.build_with_c10("oom_error", force)


def load_oom_error(torch: Torch) -> ctypes.CDLL:
    path = build_oom_error(torch)
    library = open_library(path)
    if (number := library.mmgp_oom_error_abi()) != ABI:
        raise UnavailableError(f"{path} has ABI {number}, not {ABI}. Run `python -m mmgp.allocator.build`.")
    return library
