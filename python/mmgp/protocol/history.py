"""Samples over time, in bounded memory. Older ones are merged, and a merge keeps the figures of the highest."""

import bisect
import functools
from collections.abc import Callable, Iterable

Sample = dict[str, float]  # A sample maps names to figures. `t` is its time, in seconds.

# A device's figures are parts of one whole, which these add up to. Mixing two samples' parts could exceed it.
_HEIGHT = ("reserved", "spilled", "asleep", "others", "resident", "outside")
# These are peaks and counters, which keep their highest values.
_HIGHEST = ("peak", "peak_reserved", "moved_in", "moved_out", "waited_us", "uploaded", "upload_waited_us")


class History:
    """A sample of age A stands for at most A / `detail` seconds, so their count grows as the logarithm of time."""

    def __init__(self, detail: int) -> None:
        self.samples: list[Sample] = []
        self._detail = detail
        self._next_merge = 2 * detail

    def add(self, sample: Sample) -> None:
        if self.samples and sample["t"] <= self.samples[-1]["t"]:
            return
        self.samples.append(sample)
        if len(self.samples) >= self._next_merge:
            now = sample["t"]
            self.samples = [*_merged(self.samples[:-1], lambda t: (now - t) / self._detail), sample]
            self._next_merge = len(self.samples) + self._detail

    def at(self, time: float) -> Sample:
        """Returns the latest sample up to this time, or an empty one."""
        index = bisect.bisect(self.samples, time, key=lambda each: each["t"])
        return self.samples[index - 1] if index else {}

    def between(self, start: float, end: float, points: int) -> list[Sample]:
        """Returns about `points` samples between two times, and the nearest on each side. The last is not merged."""
        samples = self.samples
        first, last = (bisect.bisect(samples, t, key=lambda each: each["t"]) for t in (start, end))
        inside = samples[first:last]
        width = (inside[-1]["t"] - inside[0]["t"]) / points if inside else 0
        merged = [*_merged(inside[:-1], lambda t: width), *inside[-1:]]
        return [*samples[max(first - 1, 0) : first], *merged, *samples[last : last + 1]]


def _merged(samples: Iterable[Sample], width_at: Callable[[float], float]) -> list[Sample]:
    """Merges neighbouring samples. The result has the time of its last part, and also notes that of its first."""
    runs: list[list[Sample]] = []
    for sample in samples:
        if runs and sample["t"] - _start_of(runs[-1][0]) < width_at(sample["t"]):
            runs[-1].append(sample)
        else:
            runs.append([sample])
    return [run[0] if len(run) == 1 else _merge(run) for run in runs]


def _start_of(sample: Sample) -> float:
    return sample.get("since", sample["t"])


def _merge(run: list[Sample]) -> Sample:
    merged = {"t": run[-1]["t"], "since": _start_of(run[0])}
    for prefix, (names, height, highest) in _devices_in(tuple({**run[0], **run[-1]})).items():
        top = max(run, key=lambda each: (sum([each.get(name, 0) for name in height]), each.get(f"{prefix}live", 0)))
        merged |= {name: top[name] for name in names if name in top}
        merged |= {name: max([each.get(name, 0) for each in run]) for name in highest}
    return merged


@functools.lru_cache(maxsize=16)
def _devices_in(names: tuple[str, ...]) -> dict[str, tuple[list[str], list[str], list[str]]]:
    """Sorts figures' names by their device's prefix: all of them, those that add up to its height, and the peaks."""
    devices: dict[str, tuple[list[str], list[str], list[str]]] = {}
    for name in set(names) - {"t", "since"}:
        part = name.rpartition(".")[2]
        own, height, highest = devices.setdefault(name.removesuffix(part), ([], [], []))
        own.append(name)
        height += [name] * (part in _HEIGHT)
        highest += [name] * (part in _HIGHEST)
    return devices
