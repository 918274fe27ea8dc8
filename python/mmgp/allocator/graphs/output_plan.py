"""Places a capture's outputs in the storage of its warm-up's outputs."""

import weakref
from typing import TYPE_CHECKING

from mmgp._install.installation import INSTALLATION
from mmgp.allocator.graphs.arguments import PoolId, block_of, current_stream, pool_of

if TYPE_CHECKING:
    import torch


class OutputPlan:
    """Records the order of this thread's allocations in the pool, on the current device, from now on."""

    def __init__(self, pool: PoolId) -> None:
        named, binding = pool_of(pool), INSTALLATION.binding
        # PyTorch's plug-in hook ends the process if two tensors have one address.
        self._core = INSTALLATION.core if binding and binding.backend else None
        if self._core is not None:
            device = current_stream().device
            self._plan = (device, self._core.output_plans.open(device, named))
            self._close = weakref.finalize(self, self._core.output_plans.close, *self._plan)

    def __enter__(self) -> "OutputPlan":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def pause(self) -> None:
        """Stops recording allocations."""
        if self._core is not None:
            self._core.output_plans.pause(*self._plan)

    def bind(self, tensor: "torch.Tensor") -> None:
        """Marks an output of the warm-up. The plan keeps its storage until `close`."""
        block = block_of(tensor)
        if self._core is None or tensor.numel() == 0:
            return
        if block is None:
            raise ValueError("this tensor was not allocated by mmgp")
        self._core.output_plans.bind_output(*self._plan, block.address)

    def capture(self) -> None:
        """From now on, the allocation at an output's place in the order gets that output's storage."""
        if self._core is not None:
            self._core.output_plans.follow(*self._plan)

    def finish(self) -> bool:
        """Returns whether the capture repeated the warm-up's order.

        Outputs after a difference have their own storage.
        """
        return self._core is not None and self._core.output_plans.finish(*self._plan)

    def close(self) -> None:
        if self._core is not None:
            self._close()
