"""Plays a trace against the allocator's core. No kernels run, so every stream keeps up with the CPU."""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass

from mmgp.native import abi
from mmgp.native.vmm_alloc import Core, Library, ShortageError
from mmgp.replay.trace import Trace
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


def simulate(trace: Trace, vram: int | None = None) -> Outcome:
    """`vram` is what is free for tensors. The simulated GPU has LARGEST_VRAM by default, and never more."""
    free = LARGEST_VRAM if vram is None else min(vram, LARGEST_VRAM)
    with closing(Core(Library(), simulated_vram=free)) as core:
        streams: dict[int, abi.Stream] = defaultdict(core.simulated_stream)
        addresses: dict[int, int] = {}
        failed = None
        for event in trace.events:
            try:
                if event.size is None:
                    core.free(addresses.pop(event.id))
                else:
                    addresses[event.id] = core.allocate(event.size, streams[event.stream])
            except ShortageError:
                failed = event
                break
        usage = core.simulated_usage()
        return Outcome(
            fits=failed is None,
            vram=vram,
            peak_live=trace.peak_live,
            peak_reserved=core.counters(0).reserved_bytes.all.peak,
            driver_calls=usage.calls,
            driver_ms=round(usage.microseconds / 1000, 3),
            failed_line=failed.line if failed else None,
            failed_bytes=failed.size if failed else None,
        )
