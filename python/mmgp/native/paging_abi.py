"""The part of components/vmm_alloc/api/paging.h that Python uses. A test holds it against that header."""

from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_double, c_int32, c_uint64, c_void_p
from enum import IntEnum

from mmgp.native.abi import Result, Signatures, Stat, fields


class Paging(IntEnum):
    OFF = 0
    WATCHING = 1
    ON = 2
    CHECKING = 3


class Claim(IntEnum):
    NONE = 0
    BRIEF = 1
    COLLECTIVE = 2
    COMPARES = 3
    GLANCES = 4
    FOR_GOOD = 5


class PagingStats(Structure):
    _fields_ = (
        fields(Stat, "paged_out")
        + fields(c_uint64, "twins moved_out moved_in")
        + fields(c_double, "seconds_waited")
        + fields(c_uint64, "fixed")
    )


class Record(Structure):
    _fields_ = fields(c_uint64, "kind first second third on_cpu on_gpu follows_a_wait")


class Estimate(Structure):
    _fields_ = fields(c_double, "seconds seconds_with_room seconds_waited driver_seconds") + fields(
        c_uint64, "moved_out moved_in used_in_place peak_paged_out ram"
    )


SiteVisitor = CFUNCTYPE(None, c_int32, c_char_p, c_char_p, c_uint64, c_uint64)

FUNCTIONS: Signatures = {
    "mmgp_get_paging_stats": (Result, c_void_p, c_int32, POINTER(PagingStats)),
    "mmgp_list_sites": (Result, c_void_p, SiteVisitor),
    "mmgp_estimate_paging": (Result, POINTER(Record), c_uint64, c_uint64, c_double, c_int32, POINTER(Estimate)),
}
