"""Samples over time, in bounded memory. Older ones are merged, and a merge keeps each figure's highest value."""

import bisect
from collections.abc import Callable, Iterable

Sample = dict[str, float]  # A sample maps names to figures. `t` is its time, in seconds.


class History:
    """A sample of age A stands for at most A / `detail` seconds, so their count grows as the logarithm of time."""

    def __init__(self, detail: int) -> None:
        self.samples: list[Sample] = []
        self._detail = detail
        self._next_merge = 2 * detail

    def add(self, sample: Sample) -> None:
        if self.samples and sample["t"] < self.samples[-1]["t"]:
            return
        self.samples.append(sample)
        if len(self.samples) >= self._next_merge:
            now = sample["t"]
            self.samples = _merged(self.samples, lambda t: (now - t) / self._detail)
            self._next_merge = len(self.samples) + self._detail

    def between(self, start: float, end: float, points: int) -> list[Sample]:
        """Returns at most about `points` samples between two times, and the nearest one on each side."""
        samples = self.samples
        first, last = (bisect.bisect(samples, t, key=lambda each: each["t"]) for t in (start, end))
        inside = samples[first:last]
        width = (inside[-1]["t"] - inside[0]["t"]) / points if inside else 0
        return [*samples[max(first - 1, 0) : first], *_merged(inside, lambda t: width), *samples[last : last + 1]]


def _merged(samples: Iterable[Sample], width_at: Callable[[float], float]) -> list[Sample]:
    """Merges neighbouring samples. The result has the time of its last part, and also notes that of its first."""
    merged: list[Sample] = []
    for sample in samples:
        last = merged[-1] if merged else None
        if last is not None and sample["t"] - (since := last.get("since", last["t"])) < width_at(sample["t"]):
            higher = {name: value for name, value in sample.items() if value > last.get(name, -1)}
            merged[-1] = {**last, **higher, "since": since}
        else:
            merged.append(sample)
    return merged
