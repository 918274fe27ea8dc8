"""Plays a trace against the allocator's core. No kernels run, so every stream keeps up with the CPU."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from mmgp.native import abi
from mmgp.native.vmm_alloc import Core, Library, ShortageError
from mmgp.replay.trace import Event, PoolRelease, Step, StreamUse, Trace
from mmgp.sizes import GIB

LARGEST_VRAM = 4096 * GIB


@dataclass(frozen=True)
class Outcome:
    """If the job does not fit, `peak_live` is still the whole trace's, and the other figures stop at the failure."""

    fits: bool
    vram: int | None
    peak_live: int
    peak_reserved: int
    driver_calls: int
    driver_ms: float
    failed_line: int | None
    failed_bytes: int | None


class Player:
    """Carries out what a trace does on one of its GPUs, on a simulated allocator."""

    def __init__(self, core: Core, trace: Trace, device: int = 0) -> None:
        self._core, self._trace, self._device = core, trace, device
        self._streams: dict[int, abi.Stream] = defaultdict(core.simulated_stream)
        self._addresses: dict[int, int] = {}
        self._pools: dict[int, abi.Pool] = {}  # These pools have not been released yet.
        self._pool_names: dict[int, int] = defaultdict(itertools.count(1).__next__)
        self._route = abi.Route(None, abi.Takes(lambda *unused: 1), abi.Drop(lambda unused: None))

    def play(self, step: Step) -> bool:
        """Carries out one step. Returns False if an allocation does not fit."""
        if isinstance(step, PoolRelease):
            if step.pool in self._pools:
                self._core.pools.release(0, self._pools.pop(step.pool))
        elif isinstance(step, StreamUse):
            self._core.record_stream(self._addresses.get(step.id, 0), self._streams[step.stream])
        elif step.size is None:
            self._core.free(self._addresses.pop(step.id, 0))
        elif self._trace.devices.get(step.stream, 0) == self._device:
            try:
                with self._routed_to(self._trace.pools.get(step.line, 0)):
                    self._addresses[step.id] = self._core.allocate(step.size, self._streams[step.stream])
            except ShortageError:
                return False
        return True

    def free_all(self) -> None:
        while self._addresses:
            self._core.free(self._addresses.popitem()[1])

    @contextmanager
    def _routed_to(self, number: int) -> Iterator[None]:
        if number == 0:
            yield
            return
        pool = abi.Pool(self._pool_names[number], 0)
        self._core.pools.open_route(0, pool, self._route)
        if number in self._pools:  # Each opening adds a user, and one is enough.
            self._core.pools.release(0, pool)
        self._pools[number] = pool
        try:
            yield
        finally:
            self._core.pools.close_route(0, pool)


def simulate(trace: Trace, vram: int | None = None) -> Outcome:
    """Replays a trace with `vram` bytes free for tensors. LARGEST_VRAM is both the default and the maximum.

    Each of a trace's GPUs is played alone. The outcome is that of one that does not fit, or else of the fullest.
    """
    devices = {0, *trace.devices.values()}
    return max(
        (_simulate(trace, each, vram) for each in sorted(devices)), key=lambda each: (not each.fits, each.peak_reserved)
    )


def _simulate(trace: Trace, device: int, vram: int | None) -> Outcome:
    free = LARGEST_VRAM if vram is None else min(vram, LARGEST_VRAM)
    with closing(Core(Library(), simulated_vram=free)) as core:
        player = Player(core, trace, device)
        failed = next((step for step in trace.steps() if not player.play(step) and isinstance(step, Event)), None)
        usage = core.simulated_usage()
        return Outcome(
            fits=failed is None,
            vram=vram,
            peak_live=trace.peak_live,
            peak_reserved=core.stats.counters(0).reserved_bytes.all.peak,
            driver_calls=usage.calls,
            driver_ms=round(usage.microseconds / 1000, 3),
            failed_line=failed.line if failed else None,
            failed_bytes=failed.size if failed else None,
        )
