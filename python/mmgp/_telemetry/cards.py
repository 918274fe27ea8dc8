"""What the driver says of each GPU. Asking it is slow, so an answer is kept for a while."""

import sys
import time
from typing import NamedTuple

from mmgp._torch.devices import NVML
from mmgp.native.vmm_alloc import Core


class Card(NamedTuple):
    total: int
    limit: int
    others: int  # This is the VRAM that other processes and this one's CUDA context hold.


class Cards:
    def __init__(self, core: Core | None = None, is_simulated: bool = False) -> None:
        """With no core, PyTorch's own allocator is in use."""
        self._core, self._is_simulated = core, is_simulated
        self._known: dict[int, tuple[float, Card]] = {}

    def get(self, device: int, oldest: float) -> Card:
        """Returns figures that are at most `oldest` seconds old."""
        if device not in self._known or time.monotonic() - self._known[device][0] >= oldest:
            self._known[device] = (time.monotonic(), self._ask(device))
        return self._known[device][1]

    def _ask(self, device: int) -> Card:
        free = None if self._is_simulated else NVML.free(device)
        if self._core is None:
            cuda = sys.modules["torch"].cuda
            total = limit = cuda.get_device_properties(device).total_memory
            reserved = cuda.memory_reserved(device)
        else:
            memory = self._core.memory(device)
            total, limit = memory.total, min(memory.limit, memory.total)
            free = memory.room if free is None and limit == total else free
            reserved = self._core.stats.counters(device).reserved_bytes.all.current
        return Card(total, limit, 0 if free is None else max(total - free - reserved, 0))
