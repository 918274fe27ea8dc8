"""Wraps the CUDA calls that offloading makes, so that tests can replace the GPU."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch

from mmgp import mapped, pinned
from mmgp._install.host_memory import HOST_MEMORY
from mmgp._install.installation import INSTALLATION
from mmgp._telemetry.uploads import UPLOADS
from mmgp.errors import UnavailableError

Event: TypeAlias = Any
Stream: TypeAlias = Any

_cuda: Any = torch.cuda  # Much of `torch.cuda` has no type annotations.


class Gpu:
    """Stands for the device that is current at construction, and owns a side stream for uploads."""

    def __init__(self) -> None:
        if not mapped.supported():
            raise UnavailableError("mmgp.offload needs an NVIDIA GPU, and PyTorch finds none.")
        self.device = torch.device("cuda", torch.cuda.current_device())
        # PyTorch's pool of high-priority streams is the less used of its two.
        self._side = _cuda.Stream(self.device, priority=-1)
        self._streams: dict[int, Stream] = {}
        self._counted = UPLOADS.by_device[self.device.index]
        self._timed_waits: deque[tuple[Event, Event]] = deque()

    def empty(self, nbytes: int) -> torch.Tensor:
        """Allocates VRAM. An upload into it must wait for a later `mark`, as the current stream may still use it."""
        with torch.inference_mode(False):
            memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        memory.record_stream(self._side)
        return memory

    def upload(self, copies: Iterable[tuple[torch.Tensor, torch.Tensor]], after: Iterable[Event]) -> Event:
        """Queues (target, source) copies behind earlier uploads, and returns their event. Any thread may call it."""
        for event in after:
            self._side.wait_event(event)
        with torch.cuda.stream(self._side):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
                nbytes = source.nbytes
                self._counted.nbytes += nbytes
        return self._side.record_event(_cuda.Event(blocking=True))

    def wait_for(self, uploads: Sequence[Event], stream: Stream) -> None:
        """Makes later work on the stream wait for these uploads."""
        is_timed = UPLOADS.times_waits and not self.is_capturing()
        start = None
        if is_timed and not all(event.query() for event in uploads):
            start = stream.record_event(_cuda.Event(enable_timing=True))
        for event in uploads:
            stream.wait_event(event)
        if start is not None:
            self._timed_waits.append((start, stream.record_event(_cuda.Event(enable_timing=True))))
        if is_timed:
            self._count_waits()

    def _count_waits(self) -> None:
        while self._timed_waits and self._timed_waits[0][1].query():
            start, end = self._timed_waits.popleft()
            self._counted.seconds_waited += start.elapsed_time(end) / 1000

    def current_stream(self) -> Stream:
        """Each layer asks for it, and PyTorch takes several microseconds to make the object."""
        handle = torch._C._cuda_getCurrentRawStream(self.device.index)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(self.device)
        return self._streams[handle]

    def mark(self) -> Event:
        """Records an event on the current stream."""
        return self.current_stream().record_event()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def memory(self) -> tuple[int, int]:
        """Returns the VRAM that new tensors can have, and the GPU's total."""
        room, total = torch.cuda.mem_get_info(self.device)
        reserved = torch.cuda.memory_reserved(self.device)
        if INSTALLATION.core is None and hasattr(torch.cuda, "get_per_process_memory_fraction"):
            total = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
            room = min(room, total - reserved)
        return max(room + reserved - torch.cuda.memory_allocated(self.device), 0), total

    def pin(self, nbytes: int, owner: str) -> torch.Tensor:
        with torch.cuda.device(self.device), torch.inference_mode(False):
            return pinned.empty(nbytes, torch.uint8, owner=owner)

    def in_place(self, ram: torch.Tensor) -> torch.UntypedStorage | None:
        """Returns a storage through which the GPU reads this pinned RAM, or None if somebody else has pinned it."""
        try:
            return pinned.on_device(ram, self.device).untyped_storage()
        except ValueError:
            return None

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def total_ram(self) -> int:
        return HOST_MEMORY.total_ram()
