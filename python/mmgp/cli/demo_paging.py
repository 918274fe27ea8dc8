"""The paging curve of `mmgp demo`: how much longer a job takes in a share of its live peak."""

import contextlib
import gc
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mmgp
from mmgp.native.vmm_alloc import ShortageError
from mmgp.replay import Trace, estimate
from mmgp.sizes import in_words

SHARES = (1.0, 0.9, 0.75, 0.6, 0.5, 0.35)
HEADING = f"{'share of the peak':<20}{'VRAM':>10}{'slowdown':>12}{'moved in':>12}"


class Point(NamedTuple):
    share: float
    vram: int
    slowdown: float | None = None  # It is None if the job ran out of memory.
    moved_in: int = 0

    def row(self) -> str:
        start = f"{self.share:<20.2f}{in_words(self.vram):>10}"
        if self.slowdown is None:
            return f"{start}  out of memory"
        return f"{start}{self.slowdown:>12.2f}{in_words(self.moved_in):>12}"


def simulate(trace: Trace) -> Iterator[Point]:
    for share in SHARES:
        vram = int(share * trace.peak_live)
        try:
            found = estimate(trace, vram)
        except ShortageError:
            yield Point(share, vram)
        else:
            yield Point(share, vram, found.slowdown, found.moved_in)


def measure(job: Callable[[], object]) -> Iterator[Point]:
    """Installs mmgp, and times the job with room to spare and no paging, and then with paging under each limit."""
    import torch

    mmgp.allocator.install()
    seconds_with_room, _ = _second_run(job)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    mmgp.allocator.install(spill=True)
    warnings.filterwarnings("ignore", r"GPU \d+ is full")
    for share in SHARES:
        point = Point(share, int(share * peak))
        gc.collect()
        torch.cuda.empty_cache()
        mmgp.allocator.set_vram_limit(point.vram)
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            seconds, moved_in = _second_run(job)
            point = Point(share, point.vram, seconds / seconds_with_room, moved_in)
        yield point


def _second_run(job: Callable[[], object]) -> tuple[float, int]:
    """Returns its seconds, and the bytes that it moved in. The first run loads the kernels and pins the RAM."""
    import torch

    job()
    gc.collect()
    torch.cuda.synchronize()
    start, before = time.perf_counter(), mmgp.allocator.stats()["moved_in"]
    job()
    torch.cuda.synchronize()
    return time.perf_counter() - start, mmgp.allocator.stats()["moved_in"] - before
