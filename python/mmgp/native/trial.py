"""`python -m mmgp.native.trial NAME [PATH]` fails unless that library does its job under the installed PyTorch."""

import ctypes
import sys

import torch

from mmgp.native.backend import Backend
from mmgp.native.libraries import NativeLibrary
from mmgp.native.oom_error import load_oom_error
from mmgp.native.pytorch import Torch
from mmgp.native.ram_alloc import RamAllocator
from mmgp.native.vmm_alloc import Core, Library

_SIZE = 4 << 20


def _require(condition: object, claim: str) -> None:
    if not condition:
        sys.exit(f"It is not true that {claim}.")


def _try_backend(path: str) -> None:
    """Tests the backend. Without a GPU, or free VRAM, only the swap of allocators is tested."""
    library = Library()
    has_gpu = torch.cuda.device_count() > 0 or torch.cuda.is_available()
    core = Core(library, simulated_vram=None if has_gpu else 0)
    Backend(Torch.installed(), library, ctypes.CDLL(path)).install(core)
    _require(torch.cuda.get_allocator_backend() == "mmgp", "PyTorch names mmgp as its allocator")
    if not has_gpu:
        return
    values = torch.arange(_SIZE // 8)
    try:
        tensor = values.cuda()
    except RuntimeError as error:
        if "out of memory" in str(error) or "busy or unavailable" in str(error):
            return
        raise
    _require(core.block_at(tensor.data_ptr()), "a tensor comes from mmgp")
    _require(torch.equal(tensor.cpu(), values), "a tensor keeps its values")
    _require(torch.cuda.memory_allocated() == _SIZE, "PyTorch's statistics count a tensor")
    del tensor
    torch.cuda.empty_cache()
    _require(torch.cuda.memory_reserved() == 0, "a tensor's memory goes back")


def _try_ram_alloc(path: str) -> None:
    allocator = RamAllocator(Torch.installed(), ctypes.PyDLL(path))
    allocator.install(_SIZE // 2)
    tensor = torch.ones(_SIZE, dtype=torch.uint8)
    _require(tensor.min() == 1, "a tensor keeps its values")
    _require(allocator.stats().live >= _SIZE, "a tensor comes from mmgp")
    del tensor
    _require(allocator.stats().live == 0, "a tensor is freed")


def _try_oom_error(path: str) -> None:
    """Loads the library, which shows that c10 has the symbols that it needs to throw."""
    load_oom_error(Torch.installed(), ctypes.CDLL(path))


if __name__ == "__main__":
    trial = {"vmm_backend": _try_backend, "ram_alloc": _try_ram_alloc, "oom_error": _try_oom_error}[sys.argv[1]]
    trial(sys.argv[2] if sys.argv[2:] else str(NativeLibrary(sys.argv[1], Torch.installed()).path()))
