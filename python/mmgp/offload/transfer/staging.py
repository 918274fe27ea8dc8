"""Uploads pageable weights through a small ring of pinned RAM, which a pool of threads fills."""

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
        """Starts an upload into `target`, which must not be larger than a slot, once the events in `after` complete.

        Each source comes with its offset in `target`. The future gives the event that marks the end of the upload.
        """
        if threading.main_thread().is_alive():
            return self._threads.submit(self._copy_through_slot, target, sources, after)
        # Python shuts thread pools down when the main thread ends, though other threads may run on.
        done: Future[Event] = Future()
        done.set_result(self._copy_through_slot(target, sources, after))
        return done

    def drain(self) -> None:
        """Waits until the threads have queued every upload on the GPU."""
        self._threads.shutdown()
        self._threads = ThreadPoolExecutor(THREADS, "mmgp staging")

    def _copy_through_slot(
        self, target: torch.Tensor, sources: Sequence[tuple[int, torch.Tensor]], after: Sequence[Event]
    ) -> Event:
        slot, emptied = self._slots.get()
        try:
            if emptied is not None:
                emptied.synchronize()
            # `memmove` releases the GIL, and unlike `copy_` it starts no threads of its own.
            for offset, source in sources:
                ctypes.memmove(slot.data_ptr() + offset, source.data_ptr(), len(source))
            emptied = self._gpu.upload([(target, slot[: len(target)])], after)
            return emptied
        finally:
            self._slots.put((slot, emptied))
