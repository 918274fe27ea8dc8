"""Lends a graph's input to the graph as scratch memory, once the input has been consumed."""

import ctypes
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mmgp._install.installation import INSTALLATION
from mmgp._torch.aliases import view_of
from mmgp.allocator.graphs.arguments import block_of, current_stream

if TYPE_CHECKING:
    import torch

_CAPSULE_NAME = b"dltensor"  # The name must stay alive, because a capsule does not copy it.


@dataclass
class Lifetime:
    device: int
    watch: int
    lent: bool | None = None  # This is None until `end_lifetime` has been called.


def lifetime_view(tensor: "torch.Tensor") -> tuple["torch.Tensor", Lifetime | None]:
    """Returns a view of the tensor and a token for `end_lifetime`, or `(tensor, None)` if it cannot be lent.

    If the view's last alias dies in a warm-up or a capture, later allocations there may take the tensor's memory. Its
    contents are then lost, now and at each replay, but its address stays valid.
    """
    import torch

    block, core = block_of(tensor), INSTALLATION.core
    if block is None or core is None or not _is_all_of_its_storage(tensor):
        return tensor, None
    stream = current_stream(block.stream.device)
    watch, managed = core.graphs.watch_input(block.address, tensor.untyped_storage().nbytes(), stream)
    if not managed:
        return tensor, None
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = prototype(("PyCapsule_New", ctypes.pythonapi))(managed, _CAPSULE_NAME, None)
    token = Lifetime(stream.device, watch)
    with torch.inference_mode(False):
        storage = torch.from_dlpack(capsule).untyped_storage()  # type: ignore[attr-defined]
        return view_of(storage, tensor), token


def end_lifetime(token: Lifetime | None) -> bool:
    """Keeps further allocations from taking the tensor's memory. Returns whether it had been lent."""
    if token is not None and not isinstance(token, Lifetime):
        raise TypeError(f"expected a token from lifetime_view, not {type(token).__name__}")
    if token is None or INSTALLATION.core is None:
        return False
    if token.lent is None:
        token.lent = INSTALLATION.core.graphs.end_watch(token.device, token.watch)
    return token.lent


def lifetime_available(tensor: "torch.Tensor") -> bool:
    """Returns False if the tensor cannot be lent because it is not mmgp's, or another stream is recorded on it."""
    block, core = block_of(tensor), INSTALLATION.core
    if block is None or core is None:
        return False
    return not core.graphs.has_other_streams(block.stream.device, block.address)


def _is_all_of_its_storage(tensor: "torch.Tensor") -> bool:
    """Returns whether a plain view can replace the tensor, and the tensor covers its whole storage.

    A view cannot replace a subclass or a tensor in autograd, and the rest of a larger storage may still be in use.
    """
    import torch

    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.is_quantized or tensor.is_nested or tensor.storage_offset() != 0:
        return False
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    dense = tensor.permute(by_stride).is_contiguous()
    return dense and tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
