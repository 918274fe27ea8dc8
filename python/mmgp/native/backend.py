"""The library that puts vmm_alloc behind PyTorch's allocator interface. Each torch release needs its own build."""

import ctypes
from pathlib import Path

from mmgp.errors import UnavailableError
from mmgp.native import abi, cache
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Core, Library, open_library

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 14)


def build_backend(torch: Torch, library: Library, force: bool = False) -> Path:
    """A release newer than the known ones is tried too: if the interface has changed, the compiler says so."""
    torch.require_cuda()
    known = "mmgp's backend is written for PyTorch {}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)
    if torch.release < OLDEST_TORCH:
        raise UnavailableError(f"{known}, not {torch.version}. Upgrade PyTorch to get it.")
    path = cache.path_of("vmm_backend", torch.variant)
    if force or not path.is_file():
        linkopts = [str(library.path), f"-L{torch.root / 'lib'}", "-lc10", "-lc10_cuda"]
        try:
            cache.build("vmm_backend", path, torch.copts(), linkopts, force)
        except UnavailableError as error:
            if torch.release <= NEWEST_TORCH:
                raise
            raise UnavailableError(f"{known}, not {torch.version}. {error}") from None
    return path


class Backend:
    """Loading it changes nothing yet. It finds c10 and vmm_alloc because they are loaded already."""

    def __init__(self, torch: Torch, library: Library) -> None:
        self.path = build_backend(torch, library)
        self._functions = open_library(self.path)
        built_for = (self._functions.mmgp_backend_abi(), divmod(self._functions.mmgp_backend_torch(), 100))
        if built_for != (abi.NUMBER, torch.release):
            raise UnavailableError(
                f"{self.path} was built for another PyTorch or vmm_alloc. Run `python -m mmgp.allocator.build`."
            )
        self._functions.mmgp_backend_install.argtypes = (ctypes.c_void_p,)
        self._functions.mmgp_backend_install.restype = ctypes.c_char_p

    def install(self, core: Core) -> None:
        if reason := self._functions.mmgp_backend_install(core.handle):
            raise RuntimeError(f"mmgp could not become PyTorch's allocator: {reason.decode(errors='replace')}")
