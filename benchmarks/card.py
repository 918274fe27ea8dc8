"""The GPU as the driver sees it, whichever allocator is in use."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from mmgp.sizes import GIB, MIB

_GRANULE = 2 * MIB


class Card:
    def __init__(self) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._ballast: list[ctypes.c_uint64] = []
        context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def free(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def shrink_to(self, free: int) -> None:
        """Adds or removes ballast until at most `free` bytes, and less than 2 MiB fewer, are left for every process."""
        while self._ballast and self.free() < free:
            self._call("cuMemFree_v2", self._ballast.pop())
        while (excess := self.free() - free) > 0:
            size = min(-(-excess // _GRANULE) * _GRANULE, 4 * GIB)
            address = ctypes.c_uint64()
            self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
            self._ballast.append(address)

    @contextmanager
    def shrinkable(self) -> Iterator[None]:
        try:
            yield
        finally:
            while self._ballast:
                self._call("cuMemFree_v2", self._ballast.pop())

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._cuda, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")
