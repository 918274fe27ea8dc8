"""Storages and tensors over memory that is there already."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class _Bytes:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


def storage_at(address: int, size: int, device: "torch.device", owner: object) -> "torch.UntypedStorage | None":
    """It keeps `owner` alive. None if PyTorch takes the memory for another GPU's, and so would give a copy."""
    import torch

    storage = torch.as_tensor(_Bytes(address, size, owner), device=device).untyped_storage()
    return storage if storage.data_ptr() == address else None


def view_of(storage: "torch.UntypedStorage", like: "torch.Tensor", shift: int = 0) -> "torch.Tensor":
    """A tensor on `storage` with the type, shape and strides of `like`, and its offset plus `shift` bytes."""
    import torch

    view = torch.empty(0, dtype=like.dtype, device=storage.device)
    return view.set_(storage, like.storage_offset() + shift // like.element_size(), like.shape, like.stride())
