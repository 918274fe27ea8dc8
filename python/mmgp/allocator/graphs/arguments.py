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
    """PyTorch never destroys its own streams. Their ids are 0 or odd, and an external one's is its even handle."""
    import torch

    stream = torch.cuda.current_stream(device)
    return abi.Stream(stream.cuda_stream, stream.device_index, stream.stream_id == 0 or stream.stream_id % 2 == 1)


def cuda_storage(tensor: "torch.Tensor") -> "torch.UntypedStorage | None":
    """None unless the tensor has bytes of its own on a GPU."""
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    try:
        storage = tensor.untyped_storage()
        return storage if storage.device.type == "cuda" and storage.data_ptr() else None
    except RuntimeError:  # Sparse tensors and wrapper subclasses have none.
        return None


def block_of(tensor: "torch.Tensor") -> abi.Piece | None:
    storage, core = cuda_storage(tensor), INSTALLATION.core
    return None if storage is None or core is None else core.block_at(storage.data_ptr())
