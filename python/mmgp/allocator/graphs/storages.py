"""Where a tensor's storage lies, and who else uses it."""

from typing import TYPE_CHECKING

from mmgp._install.installation import INSTALLATION
from mmgp._torch.devices import Device, index_of
from mmgp.allocator.graphs.arguments import PoolId, block_of, cuda_storage, current_stream, pool_of
from mmgp.native import abi

if TYPE_CHECKING:
    import torch


def pool_live(pool: PoolId, device: Device = None) -> int:
    """Returns the number of the pool's blocks that have not been freed."""
    named, core = pool_of(pool), INSTALLATION.core
    return 0 if core is None else core.pools.count_blocks(index_of(device), named)


def in_pool(tensor: "torch.Tensor", pool: PoolId) -> bool:
    named, block = pool_of(pool), block_of(tensor)
    return block is not None and bytes(block.pool) == bytes(named)


def owns_tensor(tensor: "torch.Tensor") -> bool:
    """Returns whether mmgp allocated the tensor's storage, in this process."""
    return block_of(tensor) is not None


def prepare_reuse(tensor: "torch.Tensor") -> None:
    """Makes the current stream wait, on the GPU, for the streams that are recorded on the tensor."""
    block, core = block_of(tensor), INSTALLATION.core
    if block is None or core is None:
        raise RuntimeError("prepare_reuse needs a tensor that mmgp allocated")
    core.graphs.wait_for_other_streams(block.address, current_stream(block.stream.device))


def same_graph_storage(first: "torch.Tensor", second: "torch.Tensor") -> bool:
    """Returns whether the two tensors have one layout, from offset 0, in the same physical memory."""
    if not graph_storage_overlaps(first, second):
        return False
    layouts = {(each.shape, each.stride(), each.dtype, each.storage_offset()) for each in (first, second)}
    if len(layouts) > 1 or first.storage_offset() != 0:
        return False
    last = sum((length - 1) * stride for length, stride in zip(first.shape, first.stride(), strict=True))
    return _compare(first, second, (last + 1) * first.element_size() if first.numel() else 0) == abi.Likeness.SAME


def graph_storage_overlaps(first: "torch.Tensor", second: "torch.Tensor") -> bool:
    """Returns whether the two tensors' storages share physical memory, including lent pages."""
    return _compare(first, second) != abi.Likeness.APART


def _compare(first: "torch.Tensor", second: "torch.Tensor", size: int | None = None) -> abi.Likeness:
    one, other, core = cuda_storage(first), cuda_storage(second), INSTALLATION.core
    if one is None or other is None or core is None or one.device != other.device:
        return abi.Likeness.APART
    ranges = [(each.data_ptr(), each.nbytes() if size is None else size) for each in (one, other)]
    return core.graphs.compare_memory(one.device.index, *ranges)
