"""The way into PyTorch where the backend cannot be had: its hook for pluggable allocators."""

import ctypes
from collections.abc import Callable
from typing import Any

from mmgp._torch import torch_settings
from mmgp.native import abi
from mmgp.native.vmm_alloc import Core

GAPS = (
    "cudnn.benchmark, torch.compile's reduce-overhead mode, MemPool, memory snapshots and sharing tensors between "
    "processes do not work"
)

_HOOKS = {
    "set_record_stream_fn": "record_stream",
    "set_reset_fn": "empty_cache",
    "set_memory_fraction_fn": "set_fraction",
    "set_begin_allocate_to_pool": "begin_pool",
    "set_end_allocate_to_pool_fn": "end_pool",
    "set_release_pool": "release_pool",
}
_SPLIT_STATS = {
    "allocation": "blocks",
    "segment": "segments",
    "active": "active_blocks",
    "inactive_split": "stranded_runs",
    "allocated_bytes": "allocated_bytes",
    "reserved_bytes": "reserved_bytes",
    "active_bytes": "active_bytes",
    "inactive_split_bytes": "stranded_bytes",
    "requested_bytes": "requested_bytes",
}
_COUNTS = {
    "num_alloc_retries": "recoveries",
    "num_ooms": "failures",
    "num_sync_all_streams": "synchronizations",
    "num_device_alloc": "pages_created",
    "num_device_free": "pages_released",
}


def install(core: Core, oom_error: ctypes.CDLL | None, memory: Callable[[int], tuple[int, int]]) -> None:
    import torch

    native: Any = torch._C
    functions = core.library.functions

    def address(name: str) -> int | None:
        return ctypes.cast(getattr(functions, f"mmgp_plugin_{name}"), ctypes.c_void_p).value

    def statistics(device: int) -> dict[str, Any]:
        return _statistics(core.counters(device))

    hook = native._cuda_customAllocator(address("allocate"), address("free"))
    for setter, name in _HOOKS.items():
        getattr(hook, setter)(address(name))
    functions.mmgp_plugin_attach(core.handle, oom_error.mmgp_throw_out_of_memory if oom_error else None)
    torch_settings.parse_now()
    native._cuda_changeCurrentAllocator(hook)

    # The hook refuses these, so the functions behind torch.cuda's and torch.accelerator's are replaced.
    replacements: dict[str, Callable[..., object]] = {
        "_cuda_memoryStats": statistics,
        "_cuda_resetPeakMemoryStats": core.reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": core.reset_totals,
        "_cuda_getMemoryFraction": core.fraction,
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_emptyCache": torch.cuda.empty_cache,
        "_accelerator_getDeviceStats": statistics,
        "_accelerator_resetPeakStats": core.reset_peaks,
        "_accelerator_resetAccumulatedStats": core.reset_totals,
        "_accelerator_getMemoryInfo": memory,
    }
    for name, function in replacements.items():
        if hasattr(native, name):
            setattr(native, name, function)


def _statistics(counters: abi.Counters) -> dict[str, Any]:
    def stat(of: abi.Stat) -> dict[str, int]:
        return {"current": of.current, "peak": of.peak, "allocated": of.added, "freed": of.removed}

    def split(of: abi.SplitStat) -> dict[str, dict[str, int]]:
        return {"all": stat(of.all), "small_pool": stat(of.in_slabs), "large_pool": stat(of.outside_slabs)}

    return {
        **{key: split(getattr(counters, field)) for key, field in _SPLIT_STATS.items()},
        **{key: getattr(counters, field) for key, field in _COUNTS.items()},
        "oversize_allocations": stat(abi.Stat()),
        "oversize_segments": stat(abi.Stat()),
        "num_oom_rejections": 0,
        "max_split_size": -1,
    }
