"""Who used each byte of a circular buffer last, and where the next user fits."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Range(NamedTuple):
    start: int
    end: int


class RingAllocator(Generic[T]):
    def __init__(self, size: int, first_owner: T, is_busy: Callable[[T], bool]) -> None:
        self._size = size
        self._is_busy = is_busy
        self._segments = [(Range(0, size), first_owner)]  # They tile the buffer, by address.
        self._head = 0

    def find(self, size: int) -> int | None:
        """The first place from the head on, going round, that no busy owner is in."""
        gaps = self._gaps()
        ahead = [Range(max(start, self._head), end) for start, end in gaps]
        return next((start for start, end in (*ahead, *gaps) if start + size <= end), None)

    def occupy(self, start: int, size: int, owner: T) -> list[tuple[Range, T]]:
        """Returns the parts of that place with their former owners."""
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

    def _gaps(self) -> list[Range]:
        gaps: list[Range] = []
        for part, owner in self._segments:
            if not self._is_busy(owner):
                start = gaps.pop().start if gaps and gaps[-1].end == part.start else part.start
                gaps.append(Range(start, part.end))
        return gaps
