"""A small ring of pinned RAM, through which threads pass the weights that are not pinned."""

import ctypes
import os
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from mmgp.offload.gpu import Event, Gpu
from mmgp.sizes import MIB

THREADS = min(os.cpu_count() or 1, 8)
SLOTS = 2 * THREADS
LARGEST_SLOT = 16 * MIB


class StagingRing:
    def __init__(self, gpu: Gpu, ram: torch.Tensor) -> None:
        self.slot_size = len(ram) // SLOTS
        self._gpu = gpu
        self._threads = ThreadPoolExecutor(THREADS, "mmgp staging")
        self._slots: queue.SimpleQueue[tuple[torch.Tensor, Event | None]] = queue.SimpleQueue()
        for slot in ram.split(self.slot_size)[:SLOTS]:  # type: ignore[no-untyped-call]
            self._slots.put((slot, None))

    def send(
        self, target: torch.Tensor, sources: Sequence[tuple[int, torch.Tensor]], after: Sequence[Event]
    ) -> Future[Event]:
        """Fills at most a slot's worth of VRAM. Each source comes with its offset in `target`."""
        if threading.main_thread().is_alive():
            return self._threads.submit(self._copy_through_slot, target, sources, after)
        done: Future[Event] = Future()  # Python has shut every pool down, though other threads may run on.
        done.set_result(self._copy_through_slot(target, sources, after))
        return done

    def drain(self) -> None:
        """Once it returns, every upload is queued on the GPU."""
        self._threads.shutdown()
        self._threads = ThreadPoolExecutor(THREADS, "mmgp staging")

    def _copy_through_slot(
        self, target: torch.Tensor, sources: Sequence[tuple[int, torch.Tensor]], after: Sequence[Event]
    ) -> Event:
        slot, emptied = self._slots.get()
        try:
            if emptied is not None:
                emptied.synchronize()
            for offset, source in sources:  # It lets go of the GIL, and unlike `copy_` starts no threads of its own.
                ctypes.memmove(slot.data_ptr() + offset, source.data_ptr(), len(source))
            emptied = self._gpu.upload([(target, slot[: len(target)])], after)
            return emptied
        finally:
            self._slots.put((slot, emptied))
