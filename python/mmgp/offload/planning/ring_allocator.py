"""Allocates ranges of a circular buffer, and remembers the last owner of each byte."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Range(NamedTuple):
    start: int
    end: int


class RingAllocator(Generic[T]):
    """A range is never freed explicitly. It can be reused as soon as `is_busy` is false for its owner."""

    def __init__(self, size: int, first_owner: T, is_busy: Callable[[T], bool]) -> None:
        self._size = size
        self._is_busy = is_busy
        self._segments = [(Range(0, size), first_owner)]  # The segments cover the whole buffer, in order of address.
        self._head = 0

    def find(self, size: int) -> int | None:
        """Returns the first free offset with room for `size`, searching round from the last allocation, or None."""
        gaps = self._gaps()
        ahead = [Range(max(start, self._head), end) for start, end in gaps]
        return next((start for start, end in (*ahead, *gaps) if start + size <= end), None)

    def occupy(self, start: int, size: int, owner: T) -> list[tuple[Range, T]]:
        """Gives the range to `owner`, and returns its parts with their former owners."""
        end = start + size
        before, taken, after = (
            [
                (Range(max(part.start, low), min(part.end, high)), former)
                for part, former in self._segments
                if max(part.start, low) < min(part.end, high)
            ]
            for low, high in ((0, start), (start, end), (end, self._size))
        )
        self._segments = [*before, (Range(start, end), owner), *after]
        self._head = end
        return taken

    def rewind(self) -> None:
        """Makes the next search begin at the start of the buffer."""
        self._head = 0

    def busy_owners(self) -> list[T]:
        return [owner for _, owner in self._segments if self._is_busy(owner)]

    def _gaps(self) -> list[Range]:
        gaps: list[Range] = []
        for part, owner in self._segments:
            if not self._is_busy(owner):
                start = gaps.pop().start if gaps and gaps[-1].end == part.start else part.start
                gaps.append(Range(start, part.end))
        return gaps
