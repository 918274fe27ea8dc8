"""The CPU in a GPU's place, so that real models run through offloading with no GPU.

An upload is as hostile as a side stream may be: it ruins its target at once, and lands only when it is waited for.
"""

import collections
import threading
import weakref

import torch

from mmgp.sizes import GIB


class Event:
    def __init__(self, gpu, uploads):
        self.gpu, self.uploads = gpu, uploads

    def synchronize(self):
        self.gpu.land(self.uploads)


class FakeGpu:
    device = torch.device("cpu")
    total = 8 * GIB

    def __init__(self):
        self.allocated = self.pinned = 0
        self._queued = collections.deque()
        self._landed = 0
        self._lock = threading.RLock()

    def _counted(self, nbytes, counter):
        with torch.inference_mode(False):
            memory = torch.full((nbytes,), 255, dtype=torch.uint8, device="cpu")
        setattr(self, counter, getattr(self, counter) + nbytes)
        weakref.finalize(memory.untyped_storage(), lambda: setattr(self, counter, getattr(self, counter) - nbytes))
        return memory

    def empty(self, nbytes):
        return self._counted(nbytes, "allocated")

    def pin(self, nbytes, owner):
        return self._counted(nbytes, "pinned")

    def upload(self, copies, after):
        with self._lock:
            for target, _ in copies:
                target.fill_(255)
            self._queued.append(copies)
            return Event(self, self._landed + len(self._queued))

    def land(self, uploads):
        with self._lock:
            while self._queued and self._landed < uploads:
                for target, source in self._queued[0]:
                    target.copy_(source)
                del self._queued[0]
                self._landed += 1

    def synchronize(self):
        self.land(float("inf"))

    def current_stream(self):
        return self

    def record_event(self):
        return Event(self, 0)

    mark = record_event

    def wait_event(self, event):
        event.synchronize()

    def wait_for(self, uploads, stream):
        for event in uploads:
            stream.wait_event(event)

    def memory(self):
        return self.total - self.allocated, self.total

    def total_ram(self):
        return 64 * GIB

    def in_place(self, ram):
        return ram.untyped_storage()

    def is_pinned(self, tensor):
        return False

    def is_capturing(self):
        return False

    def empty_cache(self):
        pass
