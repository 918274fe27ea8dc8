"""An allocator of a user's own, for a MemPool."""

import ctypes

import torch


class UserAllocator:
    """It runs Python, and asks for statistics, as vLLM's does."""

    def __init__(self):
        self.cuda, self.live = ctypes.CDLL("libcuda.so.1"), {}
        size, pointer = ctypes.c_size_t, ctypes.c_void_p
        self.functions = [
            ctypes.CFUNCTYPE(pointer, size, ctypes.c_int, pointer)(self.allocate),
            ctypes.CFUNCTYPE(None, pointer, size, ctypes.c_int, pointer)(self.free),
        ]
        self.native = torch._C._cuda_customAllocator(*(ctypes.cast(each, pointer).value for each in self.functions))

    def allocate(self, size, device, stream):
        address = ctypes.c_uint64()
        torch.cuda.memory_stats()
        self.cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size))
        self.live[address.value] = size
        return address.value

    def free(self, address, size, device, stream):
        torch.cuda.memory_stats()
        del self.live[address]
        self.cuda.cuMemFree_v2(ctypes.c_uint64(address))
