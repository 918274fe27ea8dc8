"""`python -m mmgp.native.trial NAME [PATH]` fails unless that library does its job under the installed PyTorch."""

import ctypes
import sys

import torch

from mmgp.native.backend import Backend
from mmgp.native.libraries import NativeLibrary
from mmgp.native.oom_error import load_oom_error
from mmgp.native.pager import PagerLibrary
from mmgp.native.paging_abi import Claim, Paging
from mmgp.native.pytorch import Torch
from mmgp.native.ram_alloc import RamAllocator
from mmgp.native.vmm_alloc import Core, Library

_SIZE = 4 << 20


def _require(condition: object, claim: str) -> None:
    if not condition:
        sys.exit(f"It is not true that {claim}.")


def _has_gpu() -> bool:
    return torch.cuda.device_count() > 0 or torch.cuda.is_available()


def _on_the_gpu(values: torch.Tensor) -> torch.Tensor | None:
    """Returns a copy, or None if the GPU is full or taken, which is no fault of the library."""
    try:
        return values.cuda()
    except RuntimeError as error:
        if "out of memory" in str(error) or "busy or unavailable" in str(error):
            return None
        raise


def _try_backend(path: str) -> None:
    """Tests the backend. Without a GPU, or free VRAM, only the swap of allocators is tested."""
    library, has_gpu = Library(), _has_gpu()
    core = Core(library, simulated_vram=None if has_gpu else 0)
    Backend(Torch.installed(), library, ctypes.CDLL(path)).install(core)
    _require(torch.cuda.get_allocator_backend() == "mmgp", "PyTorch names mmgp as its allocator")
    values = torch.arange(_SIZE // 8)
    if not has_gpu or (tensor := _on_the_gpu(values)) is None:
        return
    _require(core.block_at(tensor.data_ptr()), "a tensor comes from mmgp")
    _require(torch.equal(tensor.cpu(), values), "a tensor keeps its values")
    _require(torch.cuda.memory_allocated() == _SIZE, "PyTorch's statistics count a tensor")
    del tensor
    torch.cuda.empty_cache()
    _require(torch.cuda.memory_reserved() == 0, "a tensor's memory goes back")


def _try_pager(path: str) -> None:
    """Tests the pager. Without a GPU, or free VRAM, it only tests that operators still run under its callback."""
    library, has_gpu = Library(), _has_gpu()
    core = Core(library, simulated_vram=None if has_gpu else 0)
    pager = PagerLibrary(Torch.installed(), library, ctypes.PyDLL(path))
    Backend(Torch.installed(), library).install(core)
    pager.connect(core, lambda is_native: Claim.FOR_GOOD, torch.empty(0))
    pager.set_mode(Paging.CHECKING)
    try:
        values = torch.arange(_SIZE // 8)
        _require(torch.equal(values.clone(), values), "operators run on the CPU")
        if not has_gpu or (tensor := _on_the_gpu(values)) is None:
            return
        copy = tensor.clone()
        _require(torch.equal(copy.clone().cpu(), values), "a tensor keeps its values")
        _require(core.paging.stats(0).moved_out >= _SIZE, "an idle tensor is paged out")
        _require(torch.equal(tensor.cpu(), values), "a tensor that was paged out keeps its values")
    finally:
        pager.set_mode(Paging.OFF)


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
    trials = {
        "vmm_backend": _try_backend,
        "pager": _try_pager,
        "ram_alloc": _try_ram_alloc,
        "oom_error": _try_oom_error,
    }
    trials[sys.argv[1]](sys.argv[2] if sys.argv[2:] else str(NativeLibrary(sys.argv[1], Torch.installed()).path()))
