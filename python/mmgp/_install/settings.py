"""Checks the allocator's arguments before anything is changed."""

import numbers
from typing import Literal

from mmgp import variables
from mmgp.native import abi
from mmgp.sizes import MIB, Size, parse_size

LARGE_MB = 256
CHUNK_MB = 32

Spill = bool | Literal["in_place"]


def parse_spill(text: str) -> Spill | None:
    """Parses MMGP_SPILL. It returns None for "auto"."""
    if text.lower() in ("in_place", "auto"):
        return "in_place" if text.lower() == "in_place" else None
    try:
        return variables.parse_flag(text)
    except ValueError as error:
        raise ValueError(f'{error}, nor "in_place" or "auto"') from None


def parse_policy(large_mb: object, chunk_mb: object) -> abi.Policy:
    large, chunk = _mebibytes("large_mb", large_mb), _mebibytes("chunk_mb", chunk_mb)
    if chunk % (2 * MIB) != 0:
        raise ValueError(f"chunk_mb must be a multiple of 2, the driver's smallest page, not {chunk_mb!r}")
    return abi.Policy(large, chunk)


def parse_limit(value: object) -> Size:
    """Parses a VRAM limit. Any form of zero, including "0%", means no limit."""
    limit = parse_size(value)
    if limit.share is not None and limit.share > 1:
        raise ValueError(f"a VRAM limit cannot be more than 100%, as {value!r} is")
    return limit if limit.share else Size(limit.nbytes)


def parse_headroom(value: object) -> int:
    size = parse_size(value)
    if size.share is not None:
        raise ValueError(f'the headroom must be bytes, or text such as "1GiB", not {value!r}')
    return size.nbytes


def _mebibytes(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= MIB * MIB:
        raise ValueError(f"{name} must be a positive number of MiB, not {value!r}")
    return max(int(float(value) * MIB), 1)
