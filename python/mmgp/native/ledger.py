"""vmm_alloc's ledger of who holds each large allocation."""

import ctypes
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from mmgp.native import abi, python_layout
from mmgp.native.vmm_alloc import Library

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
    """What was live on a device. It stays packed, as most are never looked at."""

    device: int
    t: float
    total: int
    packed: bytes

    def groups(self, most: int | None = None) -> list[Group]:
        """The largest first."""
        return _groups(self.packed if most is None else self.packed[: most * _GROUP.size])


class Module(NamedTuple):
    address: int  # 0 if no module was running.
    class_address: int
    class_name: str


class Origin(NamedTuple):
    tag: int
    epoch: int  # It rises with each known model's death.
    inner: Module
    outer: Module
    frames: list[tuple[str, str, int]]  # The file, function and line, from the innermost.


class Ledger:
    """It is never closed, as tensors die during the exit. Its calls keep the GIL, so that none spans a fork."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._functions = ctypes.PyDLL(str(library.path))
        for name, parameters in abi.LEDGER_FUNCTIONS.items():
            getattr(self._functions, name).argtypes = parameters
        self._functions.mmgp_swap_tag.argtypes = (ctypes.c_uint64,)
        self._functions.mmgp_swap_tag.restype = ctypes.c_uint64
        self.watcher = self._functions.mmgp_note_in_ledger
        self.handle = ctypes.c_void_p()
        library.check(self._functions.mmgp_open_ledger(self.handle))

    def read_stacks(self, module_type: type | None) -> bool:
        """For all ledgers. False if this Python's cannot be read."""
        layout = python_layout.find(module_type)
        self._library.check(self._functions.mmgp_set_python(layout))
        return layout is not None

    def stop_reading_stacks(self) -> None:
        self._functions.mmgp_set_python(None)

    def swap_tag(self, tag: int) -> int:
        return int(self._functions.mmgp_swap_tag(tag))

    def note_deaths(self, modules: Sequence[int]) -> int:
        addresses = (ctypes.c_uint64 * len(modules))(*modules)
        return int(self._functions.mmgp_note_deaths(addresses, ctypes.c_uint64(len(modules))))

    def set_least(self, nbytes: int) -> None:
        self._call("mmgp_set_least", nbytes)

    def begin_phase(self) -> None:
        self._call("mmgp_begin_phase")

    def reset_totals(self) -> None:
        self._call("mmgp_reset_origin_totals")

    def take_peaks(self, device: int) -> tuple[int, int]:
        """Of the allocated and of the reserved bytes, since the last call."""
        allocated, reserved = ctypes.c_uint64(), ctypes.c_uint64()
        self._call("mmgp_take_peaks", device, allocated, reserved)
        return allocated.value, reserved.value

    def devices(self) -> list[int]:
        return list(memoryview(self._ask("mmgp_list_devices")).cast("i"))

    def moment(self, device: int, at_peak: bool, least: int) -> Moment:
        total, age = ctypes.c_uint64(), ctypes.c_double()
        packed = self._ask("mmgp_list_groups", device, at_peak, least, total, age)
        return Moment(device, time.perf_counter() - age.value, total.value, packed)

    def largest(self, device: int, least: int, most: int) -> list[Group]:
        return _groups(self._ask("mmgp_list_largest", device, least, most))

    def totals(self) -> list[Totals]:
        return list(map(Totals._make, _TOTALS.iter_unpack(self._ask("mmgp_list_totals"))))

    def origin(self, number: int) -> Origin:
        tag, epoch, *fields = self._ask("mmgp_describe_origin", number).decode(errors="replace").split("\0")[:-1]
        inner, outer, *frames = zip(fields[::3], fields[1::3], fields[2::3], strict=True)
        modules = [Module(int(address), int(kind), name) for address, kind, name in (inner, outer)]
        return Origin(
            int(tag), int(epoch), modules[0], modules[1], [(file, name, int(line)) for file, name, line in frames]
        )

    def _call(self, name: str, *arguments: Any) -> None:
        self._library.check(getattr(self._functions, name)(self.handle, *arguments))

    def _ask(self, name: str, *arguments: Any) -> bytes:
        answer = abi.Bytes()
        self._call(name, *arguments, answer)
        return answer.read()


def _groups(packed: bytes) -> list[Group]:
    return list(map(Group._make, _GROUP.iter_unpack(packed)))
