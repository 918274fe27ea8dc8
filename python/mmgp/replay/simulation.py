"""Plays a trace against the allocator's core. No kernels run, so every stream keeps up with the CPU."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass

from mmgp.native import abi
from mmgp.native.vmm_alloc import Core, Library, ShortageError
from mmgp.replay.trace import Trace, lines_of
from mmgp.replay.trace_file import TraceFile
from mmgp.sizes import GIB

LARGEST_VRAM = 4096 * GIB


@dataclass(frozen=True)
class Outcome:
    """If the job does not fit, `peak_live` is still the whole trace's, and the other figures stop at the failure.

    `fits` is None if the trace fits but stops before the job's end. The trace's `caveats` then say why.
    """

    fits: bool | None
    vram: int | None
    peak_live: int
    peak_reserved: int
    driver_calls: int
    driver_ms: float
    failed_line: int | None
    failed_bytes: int | None


class Player:
    """Carries out what a trace does on one of its GPUs, on a simulated allocator."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self._streams: dict[int, abi.Stream] = defaultdict(core.simulated_stream)
        self._addresses: dict[int, int] = {}
        self._pools: dict[int, abi.Pool] = {}  # These pools have not been released yet.
        self._pool_names: dict[int, int] = defaultdict(itertools.count(1).__next__)
        self._route = abi.Route(None, abi.Takes(lambda *unused: 1), abi.Drop(lambda unused: None))

    def allocate(self, name: int, size: int, stream: int, pool: int = 0) -> bool:
        """Returns whether the allocation fits."""
        try:
            with self._routed_to(pool) if pool else nullcontext():
                self._addresses[name] = self.core.allocate(size, self._streams[stream])
        except ShortageError:
            return False
        return True

    def free(self, name: int) -> None:
        """Like `record_stream` and `release_pool`, it ignores what belongs to another GPU."""
        if name in self._addresses:
            self.core.free(self._addresses.pop(name))

    def record_stream(self, name: int, stream: int) -> None:
        if name in self._addresses:
            self.core.record_stream(self._addresses[name], self._streams[stream])

    def release_pool(self, pool: int) -> None:
        if pool in self._pools:
            self.core.pools.release(0, self._pools.pop(pool))

    def free_all(self) -> None:
        while self._addresses:
            self.core.free(self._addresses.popitem()[1])

    @contextmanager
    def _routed_to(self, number: int) -> Iterator[None]:
        pool = abi.Pool(self._pool_names[number], 0)
        self.core.pools.open_route(0, pool, self._route)
        if number in self._pools:  # Each opening adds a user, and one is enough.
            self.core.pools.release(0, pool)
        self._pools[number] = pool
        try:
            yield
        finally:
            self.core.pools.close_route(0, pool)


_OTHER_STEPS: dict[str, Callable[..., None]] = {"f": Player.free, "r": Player.record_stream, "p": Player.release_pool}


def simulate(trace: Trace | TraceFile, vram: int | None = None) -> Outcome:
    """Replays a trace with `vram` bytes free for tensors. LARGEST_VRAM is both the default and the maximum.

    Each of a trace's GPUs is played alone. The outcome is that of one that does not fit, or else of the fullest.
    """
    free = LARGEST_VRAM if vram is None else min(vram, LARGEST_VRAM)
    with ExitStack() as stack:
        players = {
            device: Player(stack.enter_context(closing(Core(Library(), simulated_vram=free))))
            for device in sorted({0, *trace.devices.values()})
        }
        failures = _play(trace, players)
        outcomes = [_outcome(trace, vram, player.core, failures.get(device)) for device, player in players.items()]
    return max(outcomes, key=lambda each: (each.fits is False, each.peak_reserved))


def _play(trace: Trace | TraceFile, players: dict[int, Player]) -> dict[int, tuple[int, int]]:
    """Plays each GPU until a request does not fit on it. Returns the lines and the sizes of those, by device."""
    playing, failures = dict(players), {}
    for line, kind, numbers in lines_of(trace):
        if kind == "a":
            device = trace.devices.get(numbers[2], 0)
            if device in playing and not playing[device].allocate(*numbers):
                failures[device] = line, numbers[1]
                del playing[device]
                if not playing:
                    break
        elif kind in _OTHER_STEPS:
            for player in playing.values():
                _OTHER_STEPS[kind](player, *numbers)
    return failures


def _outcome(trace: Trace | TraceFile, vram: int | None, core: Core, failure: tuple[int, int] | None) -> Outcome:
    usage = core.simulated_usage()
    return Outcome(
        fits=False if failure else trace.caveats.is_complete or None,
        vram=vram,
        peak_live=trace.peak_live,
        peak_reserved=core.stats.counters(0).reserved_bytes.all.peak,
        driver_calls=usage.calls,
        driver_ms=round(usage.microseconds / 1000, 3),
        failed_line=failure[0] if failure else None,
        failed_bytes=failure[1] if failure else None,
    )
