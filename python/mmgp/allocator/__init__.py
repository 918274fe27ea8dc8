"""The VRAM allocator. Everywhere, `device=None` is the current device."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mmgp import notes
from mmgp._install import settings
from mmgp._install.installation import INSTALLATION, Mode
from mmgp._install.pressure import Callback
from mmgp._torch.devices import Device, index_of
from mmgp.allocator import debug, events, ram, ram_debug, sharing
from mmgp.allocator.graphs.lending import end_lifetime, lifetime_available, lifetime_view
from mmgp.allocator.graphs.output_plan import OutputPlan
from mmgp.allocator.graphs.storages import (
    graph_storage_overlaps,
    in_pool,
    owns_tensor,
    pool_live,
    prepare_reuse,
    same_graph_storage,
)
from mmgp.allocator.graphs.warmup import graph_warmup, in_graph_warmup, normal_allocations
from mmgp.native import abi, sources
from mmgp.native.paging_abi import PagingStats
from mmgp.native.vmm_alloc import library_path
from mmgp.sizes import Size, in_words

__all__ = [
    "OOM_ERROR_TORCH_VERSIONS",
    "STATS",
    "OutputPlan",
    "active",
    "debug",
    "describe",
    "end_lifetime",
    "events",
    "graph_storage_overlaps",
    "graph_warmup",
    "in_graph_warmup",
    "in_pool",
    "install",
    "library_path",
    "lifetime_available",
    "lifetime_view",
    "mark_peak",
    "mark_reset",
    "normal_allocations",
    "owns_tensor",
    "plain_allocations",
    "pool_live",
    "prepare_reuse",
    "ram",
    "ram_debug",
    "room",
    "same_graph_storage",
    "set_pressure_callback",
    "set_vram_limit",
    "stats",
]

_READERS: dict[str, Callable[[abi.Counters], int]] = {
    "allocated": lambda c: c.allocated_bytes.all.current,
    "reserved": lambda c: c.reserved_bytes.all.current,
    "peak_allocated": lambda c: c.allocated_bytes.all.peak,
    "peak_reserved": lambda c: c.reserved_bytes.all.peak,
    "small_cached": lambda c: c.small_cached,
    "stranded": lambda c: c.stranded_bytes.all.current,
    "chunks": lambda c: c.segments.outside_slabs.current,
    "cached_ranges": lambda c: c.free_runs,
    "stale_ranges": lambda c: c.retired_views,
    "live_large": lambda c: c.blocks.outside_slabs.current,
    "recoveries": lambda c: c.recoveries,
    "views": lambda c: c.views,
    "mappings": lambda c: c.mappings,
    "mappings_made": lambda c: c.mappings_made,
    "driver_calls": lambda c: c.driver_calls,
    "graph_pools": lambda c: c.pools,
    "spilled": lambda c: c.spilled.current,
    "peak_spilled": lambda c: c.spilled.peak,
    "spill_reserved": lambda c: c.spill_reserved.current,
    "peak_spill_reserved": lambda c: c.spill_reserved.peak,
    "driver_spilled": lambda c: c.driver_spilled,
    "asleep": lambda c: c.asleep,
}
_PAGING_READERS: dict[str, Callable[[PagingStats], int]] = {
    "paged_out": lambda p: p.paged_out.current,
    "peak_paged_out": lambda p: p.paged_out.peak,
    "moved_out": lambda p: p.moved_out,
    "moved_in": lambda p: p.moved_in,
    "waited_us": lambda p: round(p.seconds_waited * 1e6),
    "fixed": lambda p: p.fixed,
}
STATS = (*_READERS, *_PAGING_READERS)

if TYPE_CHECKING:
    active: Mode | None
    OOM_ERROR_TORCH_VERSIONS: tuple[sources.Release, sources.Release]
else:

    def __getattr__(name: str) -> object:
        if name == "active":
            return INSTALLATION.mode
        if name == "OOM_ERROR_TORCH_VERSIONS":
            return sources.known_releases("oom_error")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def install(
    mode: Mode = "vmm",
    large_mb: float = settings.LARGE_MB,
    chunk_mb: float = settings.CHUNK_MB,
    spill: settings.Spill = False,
) -> None:
    """From now on CUDA tensors come from mmgp ("vmm"), or from PyTorch's expandable segments ("expandable").

    It creates no context. Tensors from `large_mb` up may use pages of `chunk_mb`. `spill` is as for
    `mmgp.install`. The same mode again does nothing, but can turn that on. If it raises, nothing has changed.
    """
    if mode not in ("vmm", "expandable"):
        raise ValueError(f'mode must be "vmm" or "expandable", not {mode!r}')
    if spill not in (True, False, "in_place"):
        raise ValueError(f'spill must be True, False or "in_place", not {spill!r}')
    if spill and mode == "expandable":
        raise ValueError('only the "vmm" mode can spill')
    with notes.gathered():
        INSTALLATION.install(mode, settings.parse_policy(large_mb, chunk_mb))
        if spill:
            INSTALLATION.set_spill(spill)
        if INSTALLATION.binding and INSTALLATION.binding.backend:
            sharing.send_tickets()


def describe() -> str:
    """Returns one line that says where CUDA tensors come from."""
    if INSTALLATION.core is None or INSTALLATION.binding is None:
        return "PyTorch's own allocator" + (", with expandable segments." if INSTALLATION.mode else ".")
    limit = INSTALLATION.limit
    cap = f"{limit.share * 100:g}%" if limit.share else in_words(limit.nbytes) if limit.nbytes else "none"
    version, way = INSTALLATION.core.library.version, INSTALLATION.binding.name
    how = " It may spill to RAM." if INSTALLATION.pages else " It may spill to RAM, in place." * INSTALLATION.spills
    return f"vmm_alloc {version} is PyTorch's CUDA {way}. VRAM limit: {cap}.{how}"


def stats(device: Device = None) -> dict[str, int]:
    """Returns the figures named in STATS. All are 0 unless the "vmm" mode is installed."""
    counters = _counters(device)
    paging = PagingStats() if INSTALLATION.core is None else INSTALLATION.core.paging.stats(index_of(device))
    figures = {name: read(counters) for name, read in _READERS.items()}
    return figures | {name: read(paging) for name, read in _PAGING_READERS.items()}


def set_vram_limit(nbytes: int | str) -> None:
    """Caps what the process reserves on each device: bytes, or text such as "12GiB" or "80%". 0 lifts the cap.

    Live tensors stay, even if they exceed it.
    """
    limit = settings.parse_limit(nbytes)
    INSTALLATION.set_limit(limit)
    if INSTALLATION.core is None and limit != Size():
        warnings.warn('The VRAM limit has no effect until the "vmm" mode is installed.', RuntimeWarning, stacklevel=2)


def set_pressure_callback(fn: Callback | None) -> None:
    """Sets the function that a thread calls, as `fn(size, device)`, when it is short of VRAM.

    If the function returns a positive count of freed bytes, the allocation is tried again. None removes it.
    """
    if fn is not None and not callable(fn):
        raise ValueError(f"the pressure callback must be callable or None, not {fn!r}")
    INSTALLATION.pressure.set_callback(fn)


@contextmanager
def plain_allocations() -> Iterator[None]:
    """This thread's tensors come from the driver's ordinary allocations, for libraries that call cudaIpcGetMemHandle.

    In a capture or a MemPool they belong to that pool, unless it has an allocator of its own.
    Without the "vmm" mode it does nothing.
    """
    core = INSTALLATION.core
    if core is not None:
        core.enter_plain()
    try:
        yield
    finally:
        if core is not None:
            core.leave_plain()


def mark_reset(device: Device = None) -> None:
    """Starts `mark_peak` afresh. PyTorch's own peaks are not affected."""
    if INSTALLATION.core is not None:
        INSTALLATION.core.stats.reset_mark(index_of(device))


def mark_peak(device: Device = None) -> int:
    """Returns the peak of allocated bytes since `mark_reset`."""
    return int(_counters(device).peak_since_mark)


def room(device: Device = None) -> int:
    """Returns the bytes of VRAM that the allocator may still take from the driver. This starts CUDA."""
    return INSTALLATION.memory(device)[0]


def _counters(device: Device) -> abi.Counters:
    return abi.Counters() if INSTALLATION.core is None else INSTALLATION.core.stats.counters(index_of(device))
