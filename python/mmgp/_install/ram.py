"""Installs and controls the RAM allocator. mmgp.allocator.ram exports the public functions."""

import sys
import threading
import time
from collections.abc import Iterator

from mmgp._install.host_memory import HOST_MEMORY
from mmgp._telemetry import events
from mmgp._telemetry.recorder import RAM
from mmgp.native.pytorch import Torch
from mmgp.native.ram_alloc import STATS, RamAllocator, RamCause, RamStats
from mmgp.native.vmm_alloc import Library
from mmgp.sizes import GIB, MIB, bytes_of, in_words

_CAUSES = {
    RamCause.CAP: ("cap", "the cache was over its cap"),
    RamCause.PRESSURE: ("pressure", "RAM was short"),
    RamCause.PINNING: ("pinning", "RAM was needed to spill or to pin"),
    RamCause.DISABLED: ("disabled", "the allocator is disabled"),
}

_allocator: RamAllocator | None = None
_installing = threading.Lock()


def install(min_mb: float = 1, cache_gb: float | None = None, pressure_gb: float | None = None) -> None:
    """From now on CPU tensors from `min_mb` up come from mmgp. A later call changes the settings, and enables it.

    Freed pages are kept up to `cache_gb`: by default 5% of the RAM, and at most 2. They go back while less than
    `pressure_gb` is available: by default the spill margin plus the cache. A busy loop may then still keep 64 MiB for
    a moment. If it raises, nothing has changed.
    """
    global _allocator
    settings = (
        bytes_of("min_mb", min_mb, MIB),
        None if cache_gb is None else bytes_of("cache_gb", cache_gb, GIB),
        None if pressure_gb is None else bytes_of("pressure_gb", pressure_gb, GIB),
    )
    with _installing:
        allocator = _allocator or RamAllocator(Torch.installed())
        allocator.install(*settings)
        if _allocator is None:
            _allocator = allocator
            events.add_feed(_notices)
            HOST_MEMORY.set_reclaim_hook(allocator.release_for_pinning)


def is_installed() -> bool:
    return _allocator is not None


def record_origins() -> None:
    """Starts recording the origin of each large CPU tensor."""
    if _allocator is not None and RAM.ledger is None:
        ledger = RAM.open(Library())
        _allocator.set_watcher(ledger.watcher, ledger.handle)


def set_enabled(flag: bool) -> None:
    """Turns the RAM allocator on or off. Live tensors are not affected.

    While it is off, new tensors come from PyTorch's allocator, and nothing is cached.
    """
    if flag not in (True, False):
        raise ValueError(f"flag must be True or False, not {flag!r}")
    if _allocator is not None:
        _allocator.set_enabled(bool(flag))
    elif flag:
        raise RuntimeError("The RAM allocator is not installed. Call mmgp.allocator.ram.install().")


def release() -> int:
    """Gives the cache back to the system, and returns its bytes."""
    if _allocator is None:
        return 0
    freed = _allocator.release()
    frame = sys._getframe().f_back
    caller = f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})" if frame else "no Python code"
    events.record("ram release", f"{in_words(freed)} went back: called by {caller}", size=freed, caller=caller)
    return freed


def release_for_pinning() -> None:
    """Works like `release`, but a run of calls makes one event a second."""
    if _allocator is not None:
        _allocator.release(is_for_pinning=True)


def reset_peak() -> None:
    if _allocator is not None:
        _allocator.reset_peak()


def stats() -> dict[str, int]:
    """Returns the figures named in STATS. All are 0 before the install."""
    figures = RamStats() if _allocator is None else _allocator.stats()
    return {name: getattr(figures, name) for name in STATS} | {"enabled": bool(figures.enabled)}


def describe() -> str:
    """Returns one line that says where CPU tensors come from."""
    now = stats()
    if _allocator is None or not now["enabled"]:
        return "CPU tensors come from PyTorch's own allocator."
    return f"ram_alloc {_allocator.version} is PyTorch's CPU allocator. It caches up to {in_words(now['cache_cap'])}."


def _notices() -> Iterator[events.Event]:
    while _allocator is not None and (notice := _allocator.take_notice()) is not None:
        size = in_words(notice.bytes)
        common = {"t": time.perf_counter() - notice.seconds_ago, "size": notice.bytes, "count": notice.count}
        if notice.cause == RamCause.FALLBACK:
            yield {"kind": "ram fallback", "text": f"{size} was left to PyTorch's allocator", **common}
        else:
            cause, reason = _CAUSES[notice.cause]
            yield {"kind": "ram release", "text": f"{size} went back: {reason}", "cause": cause, **common}
