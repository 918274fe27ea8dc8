"""vmm_alloc's ledger of who holds each allocation."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from mmgp._analysis.moments import Group, unpack_groups
from mmgp.native import abi, ledger_abi, python_layout
from mmgp.native.ledger_abi import Activity, Ownership, Role, When
from mmgp.native.vmm_alloc import Core, Library, raise_on_error

_TOTALS, _ORIGIN = struct.Struct("4Qd"), struct.Struct("11Q")
_ROLES = tuple(Role)

Frame = tuple[str, str, int]  # A frame is a file, a function and a line.


class Totals(NamedTuple):
    origin: int
    allocations: int
    bytes: int
    freed: int
    lifetimes: float


class Reading(NamedTuple):
    """What was live on a device at one time. The groups are packed."""

    total: int
    seconds_ago: float
    phase: int
    most_saved: int
    groups: bytes


class Module(NamedTuple):
    address: int  # The address is 0 if no module was running.
    class_address: int
    class_name: str


class Origin(NamedTuple):
    tag: int
    epoch: int  # The epoch rises each time that a known model is destroyed.
    role: Role
    stack: int
    inner_frame: int  # This is the index in the stack of the frame that `inner` runs in.
    inner: Module
    outer: Module


class Ledger:
    """A native table of live allocations and their origins.

    It is never closed, because tensors are freed during the exit. Its calls keep the GIL, so none spans a fork.
    """

    def __init__(self, library: Library) -> None:
        self._c = ctypes.PyDLL(str(library.path))
        abi.declare(self._c, ledger_abi.FUNCTIONS, raise_on_error)
        self.watcher: abi.FunctionPointer = self._c.mmgp_note_in_ledger  # Another allocator reports through this.
        self.handle = ctypes.c_void_p()
        self._c.mmgp_open_ledger(self.handle)
        self._class_name = functools.cache(self._read_class_name)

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

    def begin_phase(self) -> int:
        """Returns the new phase's number."""
        self._c.mmgp_begin_phase(self.handle, phase := ctypes.c_uint32())
        return phase.value

    def reset_totals(self) -> None:
        self._c.mmgp_reset_origin_totals(self.handle)

    def claim(self, core: Core | None, ownership: Ownership) -> None:
        """Says what a storage is. The caller must keep it and its modules alive meanwhile."""
        self._c.mmgp_claim_allocation(self.handle, core and core.handle, ownership)

    def unclaimed(self, seconds: float) -> int:
        """Sums the allocations that have no role, and are at least this old."""
        total, nbytes = 0, ctypes.c_uint64()
        for device in self.devices():
            self._c.mmgp_sum_unclaimed(self.handle, device, seconds, nbytes)
            total += nbytes.value
        return total

    def origin_of_caller(self, nbytes: int) -> int:
        self._c.mmgp_origin_of_caller(self.handle, nbytes, origin := ctypes.c_uint32())
        return origin.value

    def take_activity(self, device: int) -> Activity:
        """Returns a device's figures, with the peaks since the last call."""
        self._c.mmgp_take_activity(self.handle, device, activity := Activity())
        return activity

    def devices(self) -> list[int]:
        self._c.mmgp_list_devices(self.handle, devices := abi.Bytes())
        return list(memoryview(devices.read()).cast("i"))

    def read(self, device: int, when: When, min_bytes: int) -> Reading:
        self._c.mmgp_get_moment(self.handle, device, when, min_bytes, moment := ledger_abi.Moment())
        return Reading(moment.total, moment.seconds_ago, moment.phase, moment.most_saved, moment.groups.read())

    def largest(self, device: int, min_bytes: int, most: int) -> list[Group]:
        self._c.mmgp_list_largest(self.handle, device, min_bytes, most, groups := abi.Bytes())
        return unpack_groups(groups.read())

    def totals(self) -> list[Totals]:
        self._c.mmgp_list_totals(self.handle, totals := abi.Bytes())
        return list(map(Totals._make, _TOTALS.iter_unpack(totals.read())))

    def origins(self, numbers: Sequence[int]) -> list[Origin]:
        self._c.mmgp_list_origins(
            self.handle, (ctypes.c_uint32 * len(numbers))(*numbers), len(numbers), packed := abi.Bytes()
        )
        name = self._class_name
        return [
            Origin(
                tag,
                epoch,
                _ROLES[role],
                stack,
                frame,
                Module(inner, kind, name(text)),
                Module(outer, other, name(last)),
            )
            for tag, epoch, role, stack, frame, inner, kind, text, outer, other, last in _ORIGIN.iter_unpack(
                packed.read()
            )
        ]

    def _read_class_name(self, number: int) -> str:
        self._c.mmgp_get_class_name(self.handle, number, text := abi.Bytes())
        return text.read().decode(errors="replace")

    def stack(self, number: int) -> list[Frame]:
        """Returns a stack's frames, from the innermost."""
        self._c.mmgp_describe_stack(self.handle, number, packed := abi.Bytes())
        fields = packed.read().decode(errors="replace").split("\0")[:-1]
        return list(zip(fields[::3], fields[1::3], map(int, fields[2::3]), strict=True))
