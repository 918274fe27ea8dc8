"""PyTorch's pools, streams and tensors, as the C ABI names them."""

from typing import TYPE_CHECKING, TypeAlias

from mmgp._install.installation import INSTALLATION
from mmgp.native import abi

if TYPE_CHECKING:
    import torch

PoolId: TypeAlias = tuple[int, int]


def pool_of(pool: PoolId) -> abi.Pool:
    is_pair = isinstance(pool, tuple) and len(pool) == 2
    if not (is_pair and all(type(part) is int and 0 <= part < 2**63 for part in pool) and any(pool)):
        raise ValueError(f"pool must come from torch.cuda.graph_pool_handle() or CUDAGraph.pool(), and not be {pool!r}")
    return abi.Pool(*pool)


def current_stream(device: int | None = None) -> abi.Stream:
    """Returns the current stream, marked as permanent if it is PyTorch's own, which are never destroyed.

    The ids of PyTorch's streams are 0 or odd. An external stream's id is its handle, which is even.
    """
    import torch

    stream = torch.cuda.current_stream(device)
    return abi.Stream(stream.cuda_stream, stream.device_index, stream.stream_id == 0 or stream.stream_id % 2 == 1)


def cuda_storage(tensor: "torch.Tensor") -> "torch.UntypedStorage | None":
    """Returns the tensor's storage, or None unless it has bytes of its own on a GPU."""
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    try:
        storage = tensor.untyped_storage()
        return storage if storage.device.type == "cuda" and storage.data_ptr() else None
    except RuntimeError:  # Sparse tensors and wrapper subclasses have no storage.
        return None


def block_of(tensor: "torch.Tensor") -> abi.Piece | None:
    storage, core = cuda_storage(tensor), INSTALLATION.core
    return None if storage is None or core is None else core.block_at(storage.data_ptr())
