"""Amounts of memory, as people write and read them."""

import math
import numbers
import re
from dataclasses import dataclass
from fractions import Fraction

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
LARGEST = 1 << 60

_TEXT = re.compile(r"(\d+\.?\d*|\.\d+)\s*(%|b|bytes?|([kmgt])(?:i?b)?)?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Size:
    """Either `nbytes`, or a `share` of some whole."""

    nbytes: int = 0
    share: float | None = None

    def of(self, whole: int) -> int:
        return self.nbytes if self.share is None else min(int(self.share * whole), LARGEST)


def parse_size(value: object) -> Size:
    """Reads a count of bytes, or text such as "12GiB", "12 gb" or "80%". As on a GPU's box, a GB is 2**30 bytes."""
    if isinstance(value, str) and (match := _TEXT.fullmatch(value.strip())):
        amount = Fraction(match[1])
        if match[2] == "%" and amount <= LARGEST:
            return Size(share=float(amount / 100))
        if match[3]:
            amount *= KIB ** ("kmgt".index(match[3].lower()) + 1)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and not value < 0 and value < math.inf:
        amount = Fraction(int(value) if isinstance(value, numbers.Integral) else float(value))
    else:
        raise ValueError(f'{value!r} is not a size: give bytes, or text such as "12GiB" or "80%"')
    if amount > LARGEST:
        raise ValueError(f"the size {value!r} is too large")
    if 0 < amount < 1:
        raise ValueError(f'the size {value!r} is less than a byte: write a share as text, such as "80%"')
    return Size(int(amount))


def bytes_of(name: str, value: float, unit: int) -> int:
    """Checks the argument `name`, which counts `unit` bytes."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a number from 0 up, not {value!r}")
    return math.ceil(min(float(min(value, LARGEST)) * unit, LARGEST))


def in_words(nbytes: int) -> str:
    for name, unit in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if nbytes >= unit:
            return f"{nbytes / unit:.2f} {name}"
    return f"{nbytes} bytes"
