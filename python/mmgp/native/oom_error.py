"""The library that lets the plug-in raise torch.OutOfMemoryError. Each torch release needs its own build."""

import ctypes
from pathlib import Path

from mmgp.native import abi
from mmgp.native.libraries import NativeLibrary, require_built_for
from mmgp.native.pytorch import Torch

ABI = 2
FUNCTIONS: abi.Signatures = {
    "mmgp_oom_error_abi": (ctypes.c_int32,),
    "mmgp_oom_error_torch": (ctypes.c_int32,),
    "mmgp_oom_error_version": (ctypes.c_char_p,),
}


def load_oom_error(torch: Torch, loaded: ctypes.CDLL | None = None) -> ctypes.CDLL:
    library = loaded or NativeLibrary("oom_error", torch).load()
    require_built_for(torch, library, ABI, lambda: (library.mmgp_oom_error_abi(), library.mmgp_oom_error_torch()))
    abi.declare(library, FUNCTIONS)
    return library


class OomErrorLibrary:
    def __init__(self, torch: Torch) -> None:
        functions = load_oom_error(torch)
        self.path = Path(functions._name)
        self.version: str = functions.mmgp_oom_error_version().decode()
        self.throw_out_of_memory: abi.FunctionPointer = functions.mmgp_throw_out_of_memory
