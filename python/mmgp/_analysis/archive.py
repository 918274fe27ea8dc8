"""One device's moments over time, in bounded memory."""

import bisect
import operator

from mmgp._analysis.moments import Moment

_OVERHEAD = 2048  # Each moment counts as this much larger, which also bounds their number.
_KEPT_BY_THINNING = 0.9
_NEIGHBOURS, _SAME_SIZE = 20, 0.02
_SAME_TIME = 0.05  # The ledger's clock is coarse, so two readings of one moment may differ by this many seconds.

_time_of = operator.attrgetter("t")


class Archive:
    """Keeps the highest moment, recent ones, and those that stand out from their neighbours."""

    def __init__(self, budget: int) -> None:
        self.moments: list[Moment] = []
        self._budget = budget
        self._size = 0

    def add(self, moment: Moment) -> None:
        """Adds a moment of any time. It replaces an earlier reading of the same one."""
        moments = self.moments
        first = bisect.bisect_left(moments, moment.t - _SAME_TIME, key=_time_of)
        last = bisect.bisect(moments, moment.t + _SAME_TIME, key=_time_of)
        same = next((at for at in reversed(range(first, last)) if moments[at].total == moment.total), None)
        if same is None:
            bisect.insort(moments, moment, key=_time_of)
        else:
            known = moments[same]
            moments[same] = moment._replace(t=known.t, until=max(known.until, moment.until))
            self._size -= _size_of(known)
        self._size += _size_of(moment)
        self.shrink_to(self._budget)

    def extend(self, until: float) -> None:
        """Notes that the latest moment has lasted until this time."""
        if self.moments and until > self.moments[-1].until:
            self.moments[-1] = self.moments[-1]._replace(until=until)

    def shrink_to(self, budget: int) -> None:
        if self._size > budget:
            while self._size > budget * _KEPT_BY_THINNING and self._thin():
                pass

    def at(self, time: float) -> Moment | None:
        """Returns the latest moment that is kept up to this time."""
        index = bisect.bisect(self.moments, time, key=_time_of)
        return self.moments[index - 1] if index else None

    def highest(self, start: float, end: float) -> Moment | None:
        """Returns the first of the highest moments that are kept between two times."""
        inside = (each for each in self.moments if each.until >= start and each.t <= end)
        return max(inside, key=lambda each: each.total, default=None)

    def nearest_of_size(self, time: float, total: float) -> Moment | None:
        """Returns the nearest of the moments around this time that have about this total."""
        index = bisect.bisect(self.moments, time, key=_time_of)
        around = self.moments[max(index - _NEIGHBOURS, 0) : index + _NEIGHBOURS]
        alike = (each for each in around if abs(each.total - total) <= _SAME_SIZE * total)
        return min(alike, key=lambda each: abs(each.t - time), default=None)

    def _thin(self) -> bool:
        """Drops the least important tenth, but no two neighbours. Returns whether there was any to drop."""
        moments = self.moments
        top = max(range(len(moments)), key=lambda index: moments[index].total)
        candidates = [index for index in range(1, len(moments) - 1) if index != top]
        candidates.sort(key=lambda index: self._importance(index, moments[top].total))
        dropped: set[int] = set()
        for index in candidates[: len(moments) // 10 + 1]:
            if not dropped & {index - 1, index + 1}:
                dropped.add(index)
        self.moments = [each for index, each in enumerate(moments) if index not in dropped]
        self._size = sum(map(_size_of, self.moments))
        return bool(dropped)

    def _importance(self, index: int, highest: int) -> float:
        """Adds the gap that a moment would leave, as a share of its age, to how far it stands out."""
        before, moment, after = self.moments[index - 1 : index + 2]
        gap = (after.t - before.until) / (self.moments[-1].until - moment.until + 1)
        rises = (moment.total - before.total, moment.total - after.total)
        stands_out = max(rises) if min(rises) >= 0 else min(map(abs, rises))
        return gap + stands_out / max(highest, 1)


def _size_of(moment: Moment) -> int:
    return len(moment.compressed) + _OVERHEAD
