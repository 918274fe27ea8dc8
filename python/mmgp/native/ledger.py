"""vmm_alloc's ledger of who holds each large allocation."""

import ctypes
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from mmgp.native import abi, python_layout
from mmgp.native.vmm_alloc import Library, raise_on_error

_GROUP, _TOTALS = struct.Struct("4Q2d"), struct.Struct("4Qd")


class Group(NamedTuple):
    origin: int
    allocations: int
    bytes: int
    largest: int
    oldest_s: float
    newest_s: float


class Totals(NamedTuple):
    origin: int
    allocations: int
    bytes: int
    freed: int
    lifetimes: float


class Moment(NamedTuple):
    """What was live on a device at one time. The groups stay packed, because most are never read."""

    device: int
    t: float
    total: int
    packed: bytes

    def groups(self, most: int | None = None) -> list[Group]:
        """Returns the groups, largest first."""
        return _groups(self.packed if most is None else self.packed[: most * _GROUP.size])


class Module(NamedTuple):
    address: int  # The address is 0 if no module was running.
    class_address: int
    class_name: str


class Origin(NamedTuple):
    tag: int
    epoch: int  # The epoch rises each time that a known model is destroyed.
    inner: Module
    outer: Module
    frames: list[tuple[str, str, int]]  # Each frame is a file, a function and a line. The innermost comes first.


class Ledger:
    """A native table of live allocations and their origins.

    It is never closed, because tensors are freed during the exit. Its calls keep the GIL, so none spans a fork.
    """

    def __init__(self, library: Library) -> None:
        self._c = ctypes.PyDLL(str(library.path))
        abi.declare(self._c, abi.LEDGER_FUNCTIONS, raise_on_error)
        self.watcher: abi.FunctionPointer = self._c.mmgp_note_in_ledger  # Another allocator reports through this.
        self.handle = ctypes.c_void_p()
        self._c.mmgp_open_ledger(self.handle)

    def read_stacks(self, module_type: type | None) -> bool:
        """Makes all ledgers record Python stacks. Returns False if this interpreter's cannot be read."""
        layout = python_layout.find(module_type)
        self._c.mmgp_set_python(layout)
        return layout is not None

    def stop_reading_stacks(self) -> None:
        self._c.mmgp_set_python(None)

    def swap_tag(self, tag: int) -> int:
        """Sets this thread's tag, and returns the previous one."""
        return int(self._c.mmgp_swap_tag(tag))

    def forget_modules(self, addresses: Sequence[int]) -> int:
        """Reports that the modules at these addresses were destroyed, and returns the epoch that this begins."""
        return int(self._c.mmgp_note_deaths((ctypes.c_uint64 * len(addresses))(*addresses), len(addresses)))

    def set_min_bytes(self, nbytes: int) -> None:
        self._c.mmgp_set_least(self.handle, nbytes)

    def begin_phase(self) -> None:
        self._c.mmgp_begin_phase(self.handle)

    def reset_totals(self) -> None:
        self._c.mmgp_reset_origin_totals(self.handle)

    def take_peaks(self, device: int) -> tuple[int, int]:
        """Returns the peaks of the allocated and of the reserved bytes since the last call."""
        self._c.mmgp_take_peaks(self.handle, device, allocated := ctypes.c_uint64(), reserved := ctypes.c_uint64())
        return allocated.value, reserved.value

    def devices(self) -> list[int]:
        self._c.mmgp_list_devices(self.handle, devices := abi.Bytes())
        return list(memoryview(devices.read()).cast("i"))

    def moment(self, device: int, at_peak: bool, min_bytes: int) -> Moment:
        total, age, groups = ctypes.c_uint64(), ctypes.c_double(), abi.Bytes()
        self._c.mmgp_list_groups(self.handle, device, at_peak, min_bytes, total, age, groups)
        return Moment(device, time.perf_counter() - age.value, total.value, groups.read())

    def largest(self, device: int, min_bytes: int, most: int) -> list[Group]:
        self._c.mmgp_list_largest(self.handle, device, min_bytes, most, groups := abi.Bytes())
        return _groups(groups.read())

    def totals(self) -> list[Totals]:
        self._c.mmgp_list_totals(self.handle, totals := abi.Bytes())
        return list(map(Totals._make, _TOTALS.iter_unpack(totals.read())))

    def origin(self, number: int) -> Origin:
        self._c.mmgp_describe_origin(self.handle, number, packed := abi.Bytes())
        tag, epoch, *fields = packed.read().decode(errors="replace").split("\0")[:-1]
        inner, outer, *frames = zip(fields[::3], fields[1::3], fields[2::3], strict=True)
        modules = [Module(int(address), int(kind), name) for address, kind, name in (inner, outer)]
        return Origin(
            int(tag), int(epoch), modules[0], modules[1], [(file, name, int(line)) for file, name, line in frames]
        )


def _groups(packed: bytes) -> list[Group]:
    return list(map(Group._make, _GROUP.iter_unpack(packed)))
