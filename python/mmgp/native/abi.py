"""components/vmm_alloc/api/vmm_alloc.h, as far as Python calls it."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
    string_at,
)
from typing import Any

NUMBER = 4
OK, OUT_OF_MEMORY, INVALID_ARGUMENT, OUT_OF_RAM = 0, 1, 2, 4
SPILL_OFF, SPILL_WHOLE, SPILL_SHORTFALL, SPILL_AHEAD = 0, 1, 2, 3
NOTICE_SPILL, NOTICE_OUT_OF_MEMORY, NOTICE_FIRST_REQUEST = 0, 1, 2
APART, OVERLAPPING, SAME = 0, 1, 2


def _fields(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class Policy(Structure):
    _fields_ = _fields(c_uint64, "large_request largest_page")


class Stream(Structure):
    _fields_ = _fields(c_uint64, "handle") + _fields(c_int32, "device permanent")


class Receipt(Structure):
    _fields_ = _fields(c_uint64, "address size allocated reserved") + _fields(c_int32, "device plain")


class Memory(Structure):
    _fields_ = _fields(c_uint64, "room total limit")


class Stat(Structure):
    _fields_ = _fields(c_uint64, "current peak added removed")


class SplitStat(Structure):
    _fields_ = _fields(Stat, "all in_slabs outside_slabs")


class Counters(Structure):
    _fields_ = (
        _fields(SplitStat, "blocks allocated_bytes active_blocks active_bytes requested_bytes")
        + _fields(SplitStat, "segments reserved_bytes stranded_runs stranded_bytes")
        + _fields(c_uint64, "recoveries failures synchronizations pages_created pages_released")
        + _fields(c_uint64, "peak_since_mark small_cached free_runs views retired_views mappings mappings_made")
        + _fields(c_uint64, "driver_calls pools")
        + _fields(Stat, "spilled spill_reserved")
        + _fields(c_uint64, "driver_spilled asleep")
    )


class DriverUsage(Structure):
    _fields_ = _fields(c_uint64, "calls") + _fields(c_double, "microseconds")


class Pool(Structure):
    _fields_ = _fields(c_uint64, "first second")


class Piece(Structure):
    _fields_ = (
        _fields(c_uint64, "address size requested whole_address whole_size serial")
        + _fields(Stream, "stream")
        + _fields(Pool, "pool")
        + _fields(c_int32, "state container")
    )


class Pinned(Structure):
    _fields_ = _fields(c_uint64, "on_host on_device")


class Bytes(Structure):
    _fields_ = _fields(c_void_p, "data") + _fields(c_uint64, "size")

    def read(self) -> bytes:
        return string_at(self.data, self.size) if self.size else b""


class Python(Structure):
    _fields_ = (
        _fields(c_void_p, "this_thread is_subtype line_at length_of character_at code_type module_type")
        + _fields(c_int64, "thread_frame inner_frame previous code first_local instruction first_instruction")
        + _fields(c_int64, "argument_count first_line file name")
    )


Takes = CFUNCTYPE(c_int32, c_void_p, c_uint64)
Drop = CFUNCTYPE(None, c_void_p)


class Route(Structure):
    _fields_ = (("context", c_void_p), ("takes", Takes), ("drop", Drop), ("for_capture", c_int32), ("stream", Stream))


PressureCallback = CFUNCTYPE(c_int64, c_uint64, c_int32)
Listener = CFUNCTYPE(None, c_int32, c_int32, c_uint64)
OwnerVisitor = CFUNCTYPE(None, c_char_p, c_uint64, c_uint64)

# The parameters of the functions that return a result code.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "mmgp_open": (POINTER(Policy), POINTER(c_void_p)),
    "mmgp_open_simulated": (POINTER(Policy), c_uint64, POINTER(c_void_p)),
    "mmgp_allocate": (c_void_p, c_uint64, Stream, POINTER(Receipt)),
    "mmgp_free": (c_void_p, c_uint64, POINTER(Receipt)),
    "mmgp_enter_plain": (c_void_p,),
    "mmgp_leave_plain": (c_void_p,),
    "mmgp_set_limit": (c_void_p, c_uint64, c_double),
    "mmgp_set_pressure_callback": (c_void_p, PressureCallback),
    "mmgp_get_counters": (c_void_p, c_int32, POINTER(Counters)),
    "mmgp_get_fraction": (c_void_p, c_int32, POINTER(c_double)),
    "mmgp_set_fraction": (c_void_p, c_int32, c_double),
    "mmgp_set_headroom": (c_void_p, c_uint64),
    "mmgp_expect_hidden_captures": (c_void_p,),
    "mmgp_is_capturing": (c_void_p, Stream, POINTER(c_int32)),
    "mmgp_relax_thread": (c_void_p,),
    "mmgp_reset_peaks": (c_void_p, c_int32),
    "mmgp_reset_totals": (c_void_p, c_int32),
    "mmgp_reset_mark": (c_void_p, c_int32),
    "mmgp_get_memory": (c_void_p, c_int32, POINTER(Memory)),
    "mmgp_find_block": (c_void_p, c_uint64, POINTER(Piece)),
    "mmgp_begin_warmup": (c_void_p, Pool, Stream, POINTER(c_uint64)),
    "mmgp_end_warmup": (c_void_p, c_int32, c_uint64),
    "mmgp_suspend_warmups": (c_void_p, POINTER(c_uint64)),
    "mmgp_resume_warmups": (c_void_p, c_uint64),
    "mmgp_count_blocks": (c_void_p, c_int32, Pool, POINTER(c_uint64)),
    "mmgp_has_other_streams": (c_void_p, c_int32, c_uint64, POINTER(c_int32)),
    "mmgp_wait_for_other_streams": (c_void_p, c_uint64, Stream),
    "mmgp_compare_memory": (c_void_p, c_int32, c_uint64, c_uint64, c_uint64, c_uint64, POINTER(c_int32)),
    "mmgp_watch": (c_void_p, c_uint64, c_uint64, Stream, POINTER(c_uint64), POINTER(c_void_p)),
    "mmgp_end_watch": (c_void_p, c_int32, c_uint64, POINTER(c_int32)),
    "mmgp_open_plan": (c_void_p, c_int32, Pool, POINTER(c_uint64)),
    "mmgp_pause_plan": (c_void_p, c_int32, c_uint64),
    "mmgp_bind_output": (c_void_p, c_int32, c_uint64, c_uint64),
    "mmgp_follow_plan": (c_void_p, c_int32, c_uint64),
    "mmgp_finish_plan": (c_void_p, c_int32, c_uint64, POINTER(c_int32)),
    "mmgp_close_plan": (c_void_p, c_int32, c_uint64),
    "mmgp_open_ticket": (c_void_p, c_int32, c_char_p, c_uint64, POINTER(c_uint64)),
    "mmgp_close_ticket": (c_void_p, c_int32, c_uint64),
    "mmgp_grant_peer": (c_void_p, c_int32, c_int32),
    "mmgp_set_spill": (c_void_p, c_int32),
    "mmgp_set_listener": (c_void_p, Listener),
    "mmgp_set_region": (c_void_p, c_uint64, POINTER(c_uint64)),
    "mmgp_unspill": (c_void_p, c_int32, POINTER(c_uint64)),
    "mmgp_sleep": (c_void_p, c_uint64, c_int32, POINTER(c_uint64)),
    "mmgp_wake": (c_void_p, c_uint64, POINTER(c_uint64)),
    "mmgp_pin": (c_void_p, c_int32, c_char_p, c_uint64, POINTER(Pinned)),
    "mmgp_unpin": (c_void_p, c_uint64, c_int32),
    "mmgp_collect_pinned": (c_void_p,),
    "mmgp_set_ram_cap": (c_void_p, c_uint64),
    "mmgp_set_ram_relief": (c_void_p, c_void_p),
    "mmgp_list_owners": (c_void_p, OwnerVisitor),
    "mmgp_get_ram_total": (c_void_p, POINTER(c_uint64)),
    "mmgp_record_stream": (c_void_p, c_uint64, Stream),
    "mmgp_open_route": (c_void_p, c_int32, Pool, Route),
    "mmgp_close_route": (c_void_p, c_int32, Pool),
    "mmgp_release_pool": (c_void_p, c_int32, Pool),
    "mmgp_set_ledger": (c_void_p, c_void_p),
    "mmgp_set_tracing": (c_void_p, c_int32),
    "mmgp_take_trace": (c_void_p, POINTER(Bytes)),
    "mmgp_map_pages": (c_void_p, c_int32, c_uint64, POINTER(c_uint64), POINTER(Bytes)),
    "mmgp_simulated_stream": (c_void_p, POINTER(Stream)),
    "mmgp_simulated_usage": (c_void_p, POINTER(DriverUsage)),
}

# The same for ledgers.
LEDGER_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "mmgp_open_ledger": (POINTER(c_void_p),),
    "mmgp_set_python": (POINTER(Python),),
    "mmgp_set_least": (c_void_p, c_uint64),
    "mmgp_begin_phase": (c_void_p,),
    "mmgp_reset_origin_totals": (c_void_p,),
    "mmgp_take_peaks": (c_void_p, c_int32, POINTER(c_uint64), POINTER(c_uint64)),
    "mmgp_list_devices": (c_void_p, POINTER(Bytes)),
    "mmgp_list_groups": (c_void_p, c_int32, c_int32, c_uint64, POINTER(c_uint64), POINTER(c_double), POINTER(Bytes)),
    "mmgp_list_largest": (c_void_p, c_int32, c_uint64, c_uint64, POINTER(Bytes)),
    "mmgp_list_totals": (c_void_p, POINTER(Bytes)),
    "mmgp_describe_origin": (c_void_p, c_uint32, POINTER(Bytes)),
}
