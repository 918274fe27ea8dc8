"""Installs and controls the RAM allocator. mmgp.allocator.ram is its public face."""

import ctypes
import sys
import threading
import time
from collections.abc import Iterator

from mmgp._install.installation import INSTALLATION
from mmgp._telemetry import events
from mmgp._telemetry.recorder import RAM
from mmgp.errors import UnavailableError
from mmgp.native import ram_alloc
from mmgp.native.pytorch import Torch
from mmgp.native.ram_alloc import STATS
from mmgp.native.vmm_alloc import Library
from mmgp.sizes import GIB, MIB, bytes_of, in_words

_CAUSES = {
    ram_alloc.CAP: ("cap", "the cache was over its cap"),
    ram_alloc.PRESSURE: ("pressure", "RAM was short"),
    ram_alloc.PINNING: ("pinning", "RAM was needed to spill or to pin"),
    ram_alloc.DISABLED: ("disabled", "the allocator is disabled"),
}

_library: ctypes.CDLL | None = None
_installing = threading.Lock()


def install(min_mb: float = 1, cache_gb: float | None = None, pressure_gb: float | None = None) -> None:
    """From now on CPU tensors from `min_mb` up come from mmgp. A later call changes the settings, and enables it.

    Freed pages are kept up to `cache_gb`: by default 5% of the RAM, and at most 2. They go back while less than
    `pressure_gb` is available: by default the spill margin plus the cache. A busy loop may then still keep 64 MiB for
    a moment. If it raises, nothing has changed.
    """
    global _library
    settings = (
        bytes_of("min_mb", min_mb, MIB),
        -1 if cache_gb is None else bytes_of("cache_gb", cache_gb, GIB),
        -1 if pressure_gb is None else bytes_of("pressure_gb", pressure_gb, GIB),
    )
    with _installing:
        library = _library or ram_alloc.load_ram_alloc(Torch.installed())
        if reason := library.mmgp_ram_install(*settings):
            raise UnavailableError(f"mmgp could not become PyTorch's CPU allocator: {reason.decode()}.")
        if _library is None:
            _library = library
            events.add_feed(_notices)
            INSTALLATION.set_ram_relief(library.mmgp_ram_release_for_pinning)


def is_installed() -> bool:
    return _library is not None


def keep_ledger() -> None:
    """From now on its tensors have origins."""
    if _library is not None and RAM.ledger is None:
        ledger = RAM.open(Library())
        _library.mmgp_ram_set_watcher(ledger.watcher, ledger.handle)


def set_enabled(flag: bool) -> None:
    """While it is disabled, new tensors come from PyTorch's allocator, and nothing is cached. Live ones stay."""
    if flag not in (True, False):
        raise ValueError(f"flag must be True or False, not {flag!r}")
    if _library is not None:
        _library.mmgp_ram_set_enabled(bool(flag))
    elif flag:
        raise RuntimeError("The RAM allocator is not installed. Call mmgp.allocator.ram.install().")


def release() -> int:
    """Gives the cache back to the system, and returns its bytes."""
    if _library is None:
        return 0
    freed: int = _library.mmgp_ram_release()
    frame = sys._getframe().f_back
    caller = f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})" if frame else "no Python code"
    events.record("ram release", f"{in_words(freed)} went back: called by {caller}", size=freed, caller=caller)
    return freed


def reset_peak() -> None:
    if _library is not None:
        _library.mmgp_ram_reset_peak()


def stats() -> dict[str, int]:
    """The figures named in STATS. All are 0 before the install."""
    figures = ram_alloc.RamStats()
    if _library is not None:
        _library.mmgp_ram_get_stats(figures)
    return {name: getattr(figures, name) for name in STATS} | {"enabled": bool(figures.enabled)}


def describe() -> str:
    """One line on where CPU tensors come from."""
    now = stats()
    if _library is None or not now["enabled"]:
        return "CPU tensors come from PyTorch's own allocator."
    version = _library.mmgp_ram_version().decode()
    return f"ram_alloc {version} is PyTorch's CPU allocator. It caches up to {in_words(now['cache_cap'])}."


def _notices() -> Iterator[events.Event]:
    notice = ram_alloc.RamNotice()
    while _library is not None and _library.mmgp_ram_take_notice(notice):
        size = in_words(notice.bytes)
        common = {"t": time.perf_counter() - notice.seconds_ago, "size": notice.bytes, "count": notice.count}
        if notice.cause == ram_alloc.FALLBACK:
            yield {"kind": "ram fallback", "text": f"{size} was left to PyTorch's allocator", **common}
        else:
            cause, reason = _CAUSES[notice.cause]
            yield {"kind": "ram release", "text": f"{size} went back: {reason}", "cause": cause, **common}
