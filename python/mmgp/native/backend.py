"""The library that puts vmm_alloc behind PyTorch's allocator interface. Each torch release needs its own build."""

import ctypes
from pathlib import Path

from mmgp.native import abi
from mmgp.native.libraries import NativeLibrary, require_built_for
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Core, Library

FUNCTIONS: abi.Signatures = {
    "mmgp_backend_abi": (ctypes.c_int32,),
    "mmgp_backend_torch": (ctypes.c_int32,),
    "mmgp_backend_install": (ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int32),
    "mmgp_backend_set_pinning": (ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32),
    "mmgp_backend_claim_pool": (None, ctypes.c_uint64, ctypes.c_uint64),
    "mmgp_backend_adopt": (None, ctypes.c_void_p),
}


def backend_library(torch: Torch, library: Library) -> NativeLibrary:
    torch.require_cuda()
    return NativeLibrary("vmm_backend", torch, library.path)


class Backend:
    """The loaded backend, which changes nothing until `install`. c10 and vmm_alloc must be loaded first."""

    def __init__(self, torch: Torch, library: Library, loaded: ctypes.CDLL | None = None) -> None:
        self._c = loaded or backend_library(torch, library).load()
        self.path = Path(self._c._name)
        require_built_for(
            torch, self._c, abi.NUMBER, lambda: (self._c.mmgp_backend_abi(), self._c.mmgp_backend_torch())
        )
        abi.declare(self._c, FUNCTIONS)

    def install(self, core: Core, leaves_pools: bool = False) -> None:
        """Becomes PyTorch's allocator. With `leaves_pools`, the previous one goes on serving graphs and MemPools."""
        if reason := self._c.mmgp_backend_install(core.handle, leaves_pools):
            raise RuntimeError(f"mmgp could not become PyTorch's allocator: {reason.decode(errors='replace')}")

    def set_pinning(self, core: Core, is_enabled: bool) -> bool:
        """Says whether PyTorch's new pinned tensors come from the core. Returns False if this release forbids that."""
        return bool(self._c.mmgp_backend_set_pinning(core.handle, is_enabled))

    def claim_pool(self, pool: tuple[int, int]) -> None:
        """Declares that this pool belongs to the previous allocator."""
        self._c.mmgp_backend_claim_pool(*pool)

    def adopt(self, storage_address: int) -> None:
        """Gives a storage from the previous allocator mmgp's deleter, which forwards the free."""
        self._c.mmgp_backend_adopt(storage_address)
