"""Pinned RAM: of exact sizes, counted by owner against one cap, and freed with the last tensor that uses it.

Spilled pages and sleeping regions count against the same cap. It works under any CUDA allocator.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mmgp._install.host_memory import HOST_MEMORY
from mmgp._install.installation import INSTALLATION
from mmgp._telemetry import holdings
from mmgp._telemetry.recorder import RAM
from mmgp._torch.aliases import storage_at, view_of
from mmgp._torch.devices import Device, index_of
from mmgp.errors import RamShortError
from mmgp.native.vmm_alloc import Core
from mmgp.sizes import parse_size

if TYPE_CHECKING:
    import torch

_on_device: dict[int, int] = {}  # This maps each live block's CPU address to its GPU address.


class Holding(NamedTuple):
    blocks: int
    nbytes: int


def empty(shape: int | Sequence[int], dtype: "torch.dtype | None" = None, *, owner: str = "user") -> "torch.Tensor":
    """Returns a CPU tensor in pinned RAM. Raises `mmgp.errors.RamShortError` over the cap, or if RAM is short."""
    import torch

    return _like(torch.empty(shape, dtype=dtype, device="meta"), owner)


def pin(tensor: "torch.Tensor", *, owner: str = "user") -> "torch.Tensor":
    """Returns a copy in pinned RAM, detached from autograd. A dense tensor keeps its strides."""
    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError(f"only an ordinary dense tensor can be pinned, not this {type(tensor).__name__}")
    source = tensor.detach()
    return _like(torch.empty_like(source, device="meta"), owner).copy_(source)


def on_device(tensor: "torch.Tensor", device: Device = None) -> "torch.Tensor":
    """Returns a CUDA tensor over the RAM of a tensor from this module.

    Kernels read it across the bus, not from VRAM.
    """
    import torch

    storage, gpu = tensor.untyped_storage(), torch.device("cuda", index_of(device))
    if tensor.numel() == 0:
        return torch.empty_like(tensor, device=gpu)
    if not tensor.is_cpu or storage.data_ptr() not in _on_device:
        raise ValueError("this tensor was not made by mmgp.pinned")
    alias = storage_at(_on_device[storage.data_ptr()], storage.nbytes(), gpu, owner=storage)
    if alias is None:
        raise ValueError(f"PyTorch ties this RAM to the GPU that was current when it was pinned, and not to {gpu}")
    return view_of(alias, tensor)


def is_on_device(tensor: "torch.Tensor") -> bool:
    """Returns whether the tensor's storage comes from `on_device`."""
    return tensor.is_cuda and tensor.untyped_storage().data_ptr() in list(_on_device.values())


def by_owner() -> dict[str, Holding]:
    """Returns what each owner has pinned now. mmgp's own owners are "paging", "spill", "regions" and "mapped".

    PyTorch's own pinned tensors and their cache are under "pin_memory".
    """
    return {owner: Holding(*figures) for owner, figures in HOST_MEMORY.pinned_by_owner().items()}


def set_cap(size: int | str) -> None:
    """Caps all owners but "pin_memory" together: bytes, or text such as "12GiB" or "80%" of the RAM.

    0 lifts the cap.
    """
    cap = parse_size(size).of(HOST_MEMORY.total_ram())
    HOST_MEMORY.core().host.set_cap(cap)


def _like(meta: "torch.Tensor", owner: str) -> "torch.Tensor":
    import torch

    if not isinstance(owner, str) or "\0" in owner:
        raise ValueError(f"an owner must be a name, not {owner!r}")
    size = meta.untyped_storage().nbytes()
    if size == 0:
        return torch.empty_like(meta, device="cpu")
    core = HOST_MEMORY.core()
    device = torch.cuda.current_device()
    if _may_wait():
        core.host.collect()
    try:
        block = core.host.pin(device, owner, size)
    except RamShortError:
        RAM.note_failure(0, size)
        raise
    buffer: Any = (ctypes.c_uint8 * size).from_address(block.on_host)
    _on_device[block.on_host] = block.on_device
    holdings.note_pin(block.on_host, size, owner)
    weakref.finalize(buffer, _unpin, core, block.on_host, os.getpid()).atexit = False
    return view_of(torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage(), meta)


def _unpin(core: Core, on_host: int, process: int) -> None:
    del _on_device[on_host]
    holdings.note_unpin(on_host)
    if os.getpid() == process:
        core.host.unpin(on_host, _may_wait())


def _may_wait() -> bool:
    """Returns whether a free may synchronize the GPUs, which would invalidate a capture.

    An installed allocator knows of every capture and checks for itself. Without one, PyTorch is asked.
    """
    import torch

    return INSTALLATION.core is not None or not torch.cuda.is_current_stream_capturing()
