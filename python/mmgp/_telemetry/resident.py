"""Asks the operating system how much RAM the process uses."""

import ctypes
import mmap
import os
import sys

if sys.platform == "win32":

    class _Counters(ctypes.Structure):
        """PROCESS_MEMORY_COUNTERS_EX2. An older Windows knows only the fields before `private_working_set`."""

        _fields_ = (
            ("size", ctypes.c_uint32),
            ("page_faults", ctypes.c_uint32),
            ("peak_working_set", ctypes.c_size_t),
            ("working_set", ctypes.c_size_t),
            ("pool_quotas", ctypes.c_size_t * 4),
            ("committed", ctypes.c_size_t),
            ("peak_committed", ctypes.c_size_t),
            ("private_usage", ctypes.c_size_t),
            ("private_working_set", ctypes.c_size_t),
            ("shared_committed", ctypes.c_uint64),
        )

    _get_process_memory_info = ctypes.WinDLL("kernel32").K32GetProcessMemoryInfo
    _THIS_PROCESS = ctypes.c_void_p(-1)

    def private_and_resident() -> tuple[int, int]:
        """Returns both sizes. An older Windows gives only committed memory, which is an upper bound on the first."""
        counters = _Counters()
        for size in (ctypes.sizeof(_Counters), _Counters.private_working_set.offset):
            counters.size = size
            if _get_process_memory_info(_THIS_PROCESS, ctypes.byref(counters), size):
                break
        return min(counters.private_working_set or counters.committed, counters.working_set), counters.working_set

else:

    def private_and_resident() -> tuple[int, int]:
        try:
            # The built-in `open` makes more system calls, and each releases the GIL.
            file = os.open("/proc/self/statm", os.O_RDONLY)
            try:
                resident, shared = map(int, os.read(file, 256).split()[1:3])
            finally:
                os.close(file)
        except OSError:
            return 0, 0
        return (resident - shared) * mmap.PAGESIZE, resident * mmap.PAGESIZE
