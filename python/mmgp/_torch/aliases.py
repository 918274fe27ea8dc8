"""Makes storages and tensors over existing memory."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class _Bytes:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


def storage_at(address: int, size: int, device: "torch.device", owner: object) -> "torch.UntypedStorage | None":
    """Returns a storage over this memory, which keeps `owner` alive.

    Returns None if PyTorch assigns the memory to another GPU, because it would then make a copy.
    """
    import torch

    storage = torch.as_tensor(_Bytes(address, size, owner), device=device).untyped_storage()
    return storage if storage.data_ptr() == address else None


def view_of(storage: "torch.UntypedStorage", like: "torch.Tensor", shift: int = 0) -> "torch.Tensor":
    """Returns a tensor on `storage` with the type, shape and strides of `like`, at its offset plus `shift` bytes."""
    import torch

    view = torch.empty(0, dtype=like.dtype, device=storage.device)
    return view.set_(storage, like.storage_offset() + shift // like.element_size(), like.shape, like.stride())


def bytes_of(storage: "torch.UntypedStorage") -> "torch.Tensor":
    import torch

    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
