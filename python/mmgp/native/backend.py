"""The library that puts vmm_alloc behind PyTorch's allocator interface. Each torch release needs its own build."""

import ctypes
from pathlib import Path

from mmgp.native import abi
from mmgp.native.libraries import Wanted, require_built_for
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Core, Library


def wanted_backend(torch: Torch, library: Library) -> Wanted:
    torch.require_cuda()
    return Wanted("vmm_backend", torch, library.path)


class Backend:
    """Loading it changes nothing yet. It finds c10 and vmm_alloc because they are loaded already."""

    def __init__(self, torch: Torch, library: Library, loaded: ctypes.CDLL | None = None) -> None:
        self._functions = loaded or wanted_backend(torch, library).load()
        self.path = Path(self._functions._name)
        require_built_for(torch, self._functions, "mmgp_backend", abi.NUMBER)
        self._functions.mmgp_backend_install.argtypes = (ctypes.c_void_p,)
        self._functions.mmgp_backend_install.restype = ctypes.c_char_p

    def install(self, core: Core) -> None:
        if reason := self._functions.mmgp_backend_install(core.handle):
            raise RuntimeError(f"mmgp could not become PyTorch's allocator: {reason.decode(errors='replace')}")
