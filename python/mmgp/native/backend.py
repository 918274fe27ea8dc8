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
        self._functions.mmgp_backend_install.argtypes = (ctypes.c_void_p, ctypes.c_int32)
        self._functions.mmgp_backend_install.restype = ctypes.c_char_p
        self._functions.mmgp_backend_claim_pool.argtypes = (ctypes.c_uint64, ctypes.c_uint64)
        self._functions.mmgp_backend_adopt.argtypes = (ctypes.c_void_p,)

    def install(self, core: Core, leaves_pools: bool = False) -> None:
        """With `leaves_pools`, the earlier allocator goes on serving every graph and MemPool."""
        if reason := self._functions.mmgp_backend_install(core.handle, leaves_pools):
            raise RuntimeError(f"mmgp could not become PyTorch's allocator: {reason.decode(errors='replace')}")

    def claim_pool(self, pool: tuple[int, int]) -> None:
        """Names one of the earlier allocator's pools."""
        self._functions.mmgp_backend_claim_pool(*pool)

    def adopt(self, storage_address: int) -> None:
        """Gives a storage of the earlier allocator's the deleter of the present one, which passes its free on."""
        self._functions.mmgp_backend_adopt(storage_address)
