"""Attaches mmgp through PyTorch's CUDAPluggableAllocator, for when the backend is not available."""

from collections.abc import Callable
from typing import Any

from mmgp._torch import torch_settings
from mmgp.native import abi
from mmgp.native.oom_error import OomErrorLibrary
from mmgp.native.vmm_alloc import Core

GAPS = (
    "cudnn.benchmark, torch.compile's reduce-overhead mode, MemPool, memory snapshots and sharing tensors between "
    "processes do not work"
)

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


def install(core: Core, oom_error: OomErrorLibrary | None, memory: Callable[[int], tuple[int, int]]) -> None:
    import torch

    native: Any = torch._C

    def statistics(device: int) -> dict[str, Any]:
        return _statistics(core.stats.counters(device))

    functions = core.attach_plugin(oom_error.throw_out_of_memory if oom_error else None)
    hook = native._cuda_customAllocator(functions.allocate, functions.free)
    hook.set_record_stream_fn(functions.record_stream)
    hook.set_reset_fn(functions.empty_cache)
    hook.set_memory_fraction_fn(functions.set_fraction)
    hook.set_begin_allocate_to_pool(functions.begin_pool)
    hook.set_end_allocate_to_pool_fn(functions.end_pool)
    hook.set_release_pool(functions.release_pool)
    torch_settings.parse_now()
    native._cuda_changeCurrentAllocator(hook)

    # A pluggable allocator does not support these calls, so the functions behind them are replaced.
    replacements: dict[str, Callable[..., object]] = {
        "_cuda_memoryStats": statistics,
        "_cuda_resetPeakMemoryStats": core.stats.reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": core.stats.reset_totals,
        "_cuda_getMemoryFraction": core.limits.fraction,
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_emptyCache": torch.cuda.empty_cache,
        "_accelerator_getDeviceStats": statistics,
        "_accelerator_resetPeakStats": core.stats.reset_peaks,
        "_accelerator_resetAccumulatedStats": core.stats.reset_totals,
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
