"""The part of components/vmm_alloc/api/ledger.h that Python uses. A test holds it against that header."""

from ctypes import POINTER, Structure, c_double, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from enum import IntEnum

from mmgp.native.abi import Bytes, Result, Signatures, fields


class Role(IntEnum):
    UNKNOWN = 0
    WEIGHT = 1
    GRADIENT = 2
    OPTIMIZER_STATE = 3
    ACTIVATION = 4
    BACKWARD = 5


class When(IntEnum):
    HIGHEST = 0
    PEAK_OF_PHASE = 1
    PEAK_OF_WINDOW = 2
    NOW = 3


class Moment(Structure):
    _fields_ = (
        ("total", c_uint64),
        ("seconds_ago", c_double),
        *fields(c_uint64, "phase most_saved"),
        ("groups", Bytes),
    )


class Activity(Structure):
    _fields_ = fields(c_uint64, "allocated peak_allocated peak_reserved changes")


class Python(Structure):
    _fields_ = (
        fields(c_void_p, "this_thread is_subtype line_at length_of character_at code_type module_type text_type")
        + fields(c_int64, "thread_frame inner_frame previous code first_local instruction first_instruction")
        + fields(c_int64, "argument_count first_line file name text_state ascii_text")
    )


class Ownership(Structure):
    _fields_ = (
        ("key", c_void_p),
        ("address", c_uint64),
        *fields(c_void_p, "inner outer"),
        *fields(c_int32, "device role"),
    )


FUNCTIONS: Signatures = {
    "mmgp_swap_tag": (c_uint64, c_uint64),
    "mmgp_note_deaths": (c_uint32, POINTER(c_uint64), c_uint64),
    "mmgp_open_ledger": (Result, POINTER(c_void_p)),
    "mmgp_set_python": (Result, POINTER(Python)),
    "mmgp_set_least": (Result, c_void_p, c_uint64),
    "mmgp_begin_phase": (Result, c_void_p, POINTER(c_uint32)),
    "mmgp_reset_origin_totals": (Result, c_void_p),
    "mmgp_claim_allocation": (Result, c_void_p, c_void_p, POINTER(Ownership)),
    "mmgp_sum_unclaimed": (Result, c_void_p, c_int32, c_double, POINTER(c_uint64)),
    "mmgp_origin_of_caller": (Result, c_void_p, c_uint64, POINTER(c_uint32)),
    "mmgp_take_activity": (Result, c_void_p, c_int32, POINTER(Activity)),
    "mmgp_get_moment": (Result, c_void_p, c_int32, c_int32, c_uint64, POINTER(Moment)),
    "mmgp_list_devices": (Result, c_void_p, POINTER(Bytes)),
    "mmgp_list_largest": (Result, c_void_p, c_int32, c_uint64, c_uint64, POINTER(Bytes)),
    "mmgp_list_totals": (Result, c_void_p, POINTER(Bytes)),
    "mmgp_list_origins": (Result, c_void_p, POINTER(c_uint32), c_uint64, POINTER(Bytes)),
    "mmgp_get_class_name": (Result, c_void_p, c_uint32, POINTER(Bytes)),
    "mmgp_describe_stack": (Result, c_void_p, c_uint32, POINTER(Bytes)),
}
