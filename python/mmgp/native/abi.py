"""The part of components/vmm_alloc/api/vmm_alloc.h that Python uses. A test holds it against that header."""

import ctypes
from _ctypes import CFuncPtr
from collections.abc import Callable, Mapping
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_uint64,
    c_void_p,
    string_at,
)
from enum import IntEnum
from typing import Any, TypeAlias

NUMBER = 8

FunctionPointer: TypeAlias = CFuncPtr
# Each value is a C function's result type, followed by its parameters' types.
Signatures: TypeAlias = Mapping[str, tuple[Any, ...]]


class Result(IntEnum):
    OK = 0
    OUT_OF_MEMORY = 1
    INVALID_ARGUMENT = 2
    FAILED = 3
    OUT_OF_RAM = 4


class Spill(IntEnum):
    OFF = 0
    WHOLE = 1
    SHORTFALL = 2
    AHEAD = 3


class Notice(IntEnum):
    SPILL = 0
    OUT_OF_MEMORY = 1
    FIRST_REQUEST = 2
    PAGED_OUT = 3
    FIXED = 4


class Likeness(IntEnum):
    APART = 0
    OVERLAPPING = 1
    SAME = 2


def declare(library: ctypes.CDLL, signatures: Signatures, check: Callable[..., Any] | None = None) -> None:
    """Gives the library's functions their types. `check` is called after each one that returns a `Result`."""
    for name, (result, *parameters) in signatures.items():
        function = getattr(library, name)
        function.restype = c_int32 if result is Result else result
        function.argtypes = [c_int32 if issubclass(each, IntEnum) else each for each in parameters]
        if result is Result:
            function.errcheck = check


def fields(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class Policy(Structure):
    _fields_ = fields(c_uint64, "large_request largest_page")


class Stream(Structure):
    _fields_ = fields(c_uint64, "handle") + fields(c_int32, "device permanent")


class Receipt(Structure):
    _fields_ = fields(c_uint64, "address size allocated reserved") + fields(c_int32, "device plain")


class Memory(Structure):
    _fields_ = fields(c_uint64, "room total limit")


class Stat(Structure):
    _fields_ = fields(c_uint64, "current peak added removed")


class SplitStat(Structure):
    _fields_ = fields(Stat, "all in_slabs outside_slabs")


class Counters(Structure):
    _fields_ = (
        fields(SplitStat, "blocks allocated_bytes active_blocks active_bytes requested_bytes")
        + fields(SplitStat, "segments reserved_bytes stranded_runs stranded_bytes")
        + fields(c_uint64, "recoveries failures synchronizations pages_created pages_released")
        + fields(c_uint64, "peak_since_mark small_cached free_runs views retired_views mappings mappings_made")
        + fields(c_uint64, "driver_calls pools")
        + fields(Stat, "spilled spill_reserved")
        + fields(c_uint64, "driver_spilled asleep")
    )


class DriverUsage(Structure):
    _fields_ = fields(c_uint64, "calls") + fields(c_double, "microseconds")


class Pool(Structure):
    _fields_ = fields(c_uint64, "first second")


class Piece(Structure):
    _fields_ = (
        fields(c_uint64, "address size requested whole_address whole_size serial")
        + fields(Stream, "stream")
        + fields(Pool, "pool")
        + fields(c_int32, "state container")
    )


class Pinned(Structure):
    _fields_ = fields(c_uint64, "on_host on_device")


class Bytes(Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_uint64, "size")

    def read(self) -> bytes:
        return string_at(self.data, self.size) if self.size else b""


Takes = CFUNCTYPE(c_int32, c_void_p, c_uint64)
Drop = CFUNCTYPE(None, c_void_p)


class Route(Structure):
    _fields_ = (("context", c_void_p), ("takes", Takes), ("drop", Drop), ("for_capture", c_int32), ("stream", Stream))


PressureCallback = CFUNCTYPE(c_int64, c_uint64, c_int32)
Listener = CFUNCTYPE(None, c_int32, c_int32, c_uint64)
OwnerVisitor = CFUNCTYPE(None, c_char_p, c_uint64, c_uint64)

# Every version of the library has these, so they can be called before its ABI is known to match.
VERSION_FUNCTIONS: Signatures = {"mmgp_vmm_abi": (c_int32,), "mmgp_vmm_version": (c_char_p,)}

FUNCTIONS: Signatures = {
    "mmgp_last_error": (c_char_p,),
    "mmgp_close": (None, c_void_p),
    "mmgp_plugin_attach": (None, c_void_p, c_void_p),
    "mmgp_open": (Result, POINTER(Policy), POINTER(c_void_p)),
    "mmgp_open_simulated": (Result, POINTER(Policy), c_uint64, POINTER(c_void_p)),
    "mmgp_allocate": (Result, c_void_p, c_uint64, Stream, POINTER(Receipt)),
    "mmgp_free": (Result, c_void_p, c_uint64, POINTER(Receipt)),
    "mmgp_enter_plain": (Result, c_void_p),
    "mmgp_leave_plain": (Result, c_void_p),
    "mmgp_set_limit": (Result, c_void_p, c_uint64, c_double),
    "mmgp_set_pressure_callback": (Result, c_void_p, PressureCallback),
    "mmgp_add_reclaim_hook": (Result, c_void_p, PressureCallback),
    "mmgp_remove_reclaim_hook": (Result, c_void_p, PressureCallback),
    "mmgp_get_counters": (Result, c_void_p, c_int32, POINTER(Counters)),
    "mmgp_get_fraction": (Result, c_void_p, c_int32, POINTER(c_double)),
    "mmgp_set_fraction": (Result, c_void_p, c_int32, c_double),
    "mmgp_set_headroom": (Result, c_void_p, c_uint64),
    "mmgp_expect_hidden_captures": (Result, c_void_p),
    "mmgp_is_capturing": (Result, c_void_p, Stream, POINTER(c_int32)),
    "mmgp_relax_thread": (Result, c_void_p),
    "mmgp_reset_peaks": (Result, c_void_p, c_int32),
    "mmgp_reset_totals": (Result, c_void_p, c_int32),
    "mmgp_reset_mark": (Result, c_void_p, c_int32),
    "mmgp_get_memory": (Result, c_void_p, c_int32, POINTER(Memory)),
    "mmgp_find_block": (Result, c_void_p, c_uint64, POINTER(Piece)),
    "mmgp_begin_warmup": (Result, c_void_p, Pool, Stream, POINTER(c_uint64)),
    "mmgp_end_warmup": (Result, c_void_p, c_int32, c_uint64),
    "mmgp_suspend_warmups": (Result, c_void_p, POINTER(c_uint64)),
    "mmgp_resume_warmups": (Result, c_void_p, c_uint64),
    "mmgp_count_blocks": (Result, c_void_p, c_int32, Pool, POINTER(c_uint64)),
    "mmgp_has_other_streams": (Result, c_void_p, c_int32, c_uint64, POINTER(c_int32)),
    "mmgp_wait_for_other_streams": (Result, c_void_p, c_uint64, Stream),
    "mmgp_compare_memory": (Result, c_void_p, c_int32, c_uint64, c_uint64, c_uint64, c_uint64, POINTER(c_int32)),
    "mmgp_watch": (Result, c_void_p, c_uint64, c_uint64, Stream, POINTER(c_uint64), POINTER(c_void_p)),
    "mmgp_end_watch": (Result, c_void_p, c_int32, c_uint64, POINTER(c_int32)),
    "mmgp_open_plan": (Result, c_void_p, c_int32, Pool, POINTER(c_uint64)),
    "mmgp_pause_plan": (Result, c_void_p, c_int32, c_uint64),
    "mmgp_bind_output": (Result, c_void_p, c_int32, c_uint64, c_uint64),
    "mmgp_follow_plan": (Result, c_void_p, c_int32, c_uint64),
    "mmgp_finish_plan": (Result, c_void_p, c_int32, c_uint64, POINTER(c_int32)),
    "mmgp_close_plan": (Result, c_void_p, c_int32, c_uint64),
    "mmgp_open_ticket": (Result, c_void_p, c_int32, c_char_p, c_uint64, POINTER(c_uint64)),
    "mmgp_close_ticket": (Result, c_void_p, c_int32, c_uint64),
    "mmgp_grant_peer": (Result, c_void_p, c_int32, c_int32),
    "mmgp_set_spill": (Result, c_void_p, c_int32),
    "mmgp_set_listener": (Result, c_void_p, Listener),
    "mmgp_set_region": (Result, c_void_p, c_uint64, POINTER(c_uint64)),
    "mmgp_unspill": (Result, c_void_p, c_int32, POINTER(c_uint64)),
    "mmgp_sleep": (Result, c_void_p, c_uint64, c_int32, POINTER(c_uint64)),
    "mmgp_wake": (Result, c_void_p, c_uint64, POINTER(c_uint64)),
    "mmgp_pin": (Result, c_void_p, c_int32, c_char_p, c_uint64, POINTER(Pinned)),
    "mmgp_unpin": (Result, c_void_p, c_uint64, c_int32),
    "mmgp_collect_pinned": (Result, c_void_p),
    "mmgp_host_release": (Result, c_void_p, c_int32),
    "mmgp_set_ram_cap": (Result, c_void_p, c_uint64),
    "mmgp_set_ram_relief": (Result, c_void_p, c_void_p),
    "mmgp_list_owners": (Result, c_void_p, OwnerVisitor),
    "mmgp_get_ram_total": (Result, c_void_p, POINTER(c_uint64)),
    "mmgp_record_stream": (Result, c_void_p, c_uint64, Stream),
    "mmgp_open_route": (Result, c_void_p, c_int32, Pool, Route),
    "mmgp_close_route": (Result, c_void_p, c_int32, Pool),
    "mmgp_release_pool": (Result, c_void_p, c_int32, Pool),
    "mmgp_set_ledger": (Result, c_void_p, c_void_p),
    "mmgp_explain_failure": (Result, c_char_p),
    "mmgp_set_tracing": (Result, c_void_p, c_int32),
    "mmgp_take_trace": (Result, c_void_p, POINTER(Bytes)),
    "mmgp_map_pages": (Result, c_void_p, c_int32, c_uint64, POINTER(c_uint64), POINTER(Bytes)),
    "mmgp_simulated_stream": (Result, c_void_p, POINTER(Stream)),
    "mmgp_simulated_usage": (Result, c_void_p, POINTER(DriverUsage)),
}
