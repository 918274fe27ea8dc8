"""Finds the holders whose lowest level keeps rising."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mmgp._analysis.breakdown import UNKNOWN, folded
from mmgp._analysis.moments import Moment, Origins

SHORTEST_SPAN = 10  # This is in seconds, as the spans are.
_SPANS = [SHORTEST_SPAN * 4**power for power in reversed(range(8))]
_LONGEST_LOAD = 600  # Weights and an optimizer's state that grow for no longer than this are being loaded.
_SHORTEST_STAIRS, _FEWEST_STEPS = 60, 3
_SLICES = 8
_MOMENTS_A_SLICE = 3
_ABOUT_AS_LARGE = 0.7

_Key = tuple[str, str, str, str, str]
_FIELDS = ("model", "module", "line", "caller", "role")
_UNRECORDED: _Key = ("", "", "small tensors with no origin", "", "other")


class _Levels(NamedTuple):
    t: float
    bytes: Counter[_Key]
    allocations: Counter[_Key]
    oldest_s: dict[_Key, float]
    newest_s: dict[_Key, float]


class LeakFinder:
    """Keeps the sums of the moments that it has read, because the next search reads mostly the same ones."""

    def __init__(self) -> None:
        self._known: dict[tuple[float, bytes], _Levels] = {}

    def find(self, moments: Sequence[Moment], origins: Origins, end: float) -> list[dict[str, Any]]:
        """Lists what has grown up to `end`, the fastest first. Each is judged over the longest span that shows it."""
        moments = [each for each in moments if each.t <= end]
        whole = end - moments[0].t if moments else 0
        known, read = self._known, dict[tuple[float, bytes], _Levels]()

        def levels_of(moment: Moment) -> _Levels:
            key = (moment.t, moment.compressed)
            read[key] = read.get(key) or known.get(key) or _sum_up(moment, origins)
            return read[key]

        found: dict[_Key, dict[str, Any]] = {}
        earlier: list[_Levels] = []
        for span in [whole, *(each for each in _SPANS if each < whole)] if whole >= SHORTEST_SPAN else ():
            parts = list(_slices(moments, end - span, span))
            slices = [[levels_of(each) for each in sorted(part[:_MOMENTS_A_SLICE])] for part in parts]
            before = [each for each in earlier if each.t < end - span]
            latest = levels_of(moments[-1])
            for key in latest.bytes.keys() - found.keys():
                if _may_leak(key, slices[0][0], latest, end, span) and (
                    rate := _rate(key, slices, before, span, latest.oldest_s[key] >= span / 2)
                ):
                    names = dict(zip(_FIELDS, key, strict=True))
                    figures = {"bytes": latest.bytes[key], "allocations": latest.allocations[key]}
                    found[key] = {**names, **figures, "bytes_a_second": rate, "seconds": round(span, 3)}
            earlier += itertools.chain(
                *slices, (levels_of(each) for part in parts for each in part[-_MOMENTS_A_SLICE:])
            )
        self._known = read
        return sorted(found.values(), key=lambda each: -each["bytes_a_second"])


def _slices(moments: Sequence[Moment], start: float, span: float) -> Iterator[list[Moment]]:
    """Yields the moments of each slice of the span, the lowest first. A slice with none gets the one before it."""
    for index in range(_SLICES):
        begin, end = (start + span * each / _SLICES for each in (index, index + 1))
        inside = [each for each in moments if begin < each.t <= end]
        inside = inside or [next((each for each in reversed(moments) if each.t <= begin), moments[0])]
        yield sorted(inside, key=lambda each: each.total)


def _may_leak(key: _Key, first: _Levels, latest: _Levels, end: float, span: float) -> bool:
    """Rules out a model that is being loaded, and growth that has paused for several times its usual gap."""
    if key[_FIELDS.index("role")] in ("weights", "optimizer") and span <= _LONGEST_LOAD:
        return False
    gap = span / max(latest.allocations[key] - first.allocations[key], _FEWEST_STEPS)
    return latest.newest_s[key] + end - latest.t <= max(2 * gap, SHORTEST_SPAN)


def _rate(
    key: _Key, slices: Sequence[Sequence[_Levels]], before: Sequence[_Levels], span: float, has_old_ones: bool
) -> float:
    """Returns the growth in bytes a second, or 0 if this holder does not keep growing."""
    floors = [min((each.bytes[key], each.t) for each in part) for part in slices]
    rises = [later - sooner for (sooner, _), (later, _) in itertools.pairwise(floors)]
    steps = len(rises) - rises.count(0)
    fewest = _FEWEST_STEPS if has_old_ones and span >= _SHORTEST_STAIRS else len(rises) - 1
    if min(rises) < 0 or steps < fewest or not any(rises[-_FEWEST_STEPS:]):
        return 0
    # What has been about as large before, and has shrunk since, is a cache that is filling again.
    if any(each.bytes[key] > max(floors[0][0], _ABOUT_AS_LARGE * floors[-1][0]) for each in before):
        return 0
    # Tensors that are made anew in each step can rise by chance. One that is replaced by a larger one never falls.
    every_level = [each.bytes[key] for part in slices for each in part]
    if not has_old_ones and every_level != sorted(every_level):
        return 0
    # The growth may have begun anywhere in the slice of its first rise.
    first = next(index for index, rise in enumerate(rises) if rise) + 1
    (sooner, since), (later, until) = floors[first], floors[-1]
    return (later - sooner) / (until - since)


def _sum_up(moment: Moment, origins: Origins) -> _Levels:
    levels = _Levels(moment.t, Counter(), Counter(), {}, {})
    for group in moment.groups():
        origin = origins.get(group.origin, UNKNOWN)
        key = (origin.model, folded(origin.module), origin.line, origin.caller, origin.role)
        levels.bytes[key] += group.bytes
        levels.allocations[key] += group.allocations
        levels.oldest_s[key] = max(levels.oldest_s.get(key, 0), group.oldest_s)
        levels.newest_s[key] = min(levels.newest_s.get(key, group.newest_s), group.newest_s)
    if (unrecorded := moment.total - levels.bytes.total()) > 0:
        levels.bytes[_UNRECORDED], levels.oldest_s[_UNRECORDED], levels.newest_s[_UNRECORDED] = unrecorded, 0, 0
    return levels
