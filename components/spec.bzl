"""The one description of the native libraries. Literals only: Bazel loads it, and mmgp.native.compiler parses it."""

# By folder under components/. On Windows, a file named *_windows.cpp takes the place of its *_linux.cpp.
SOURCES = {
    "base": [
        "free_runs.cpp",
        "system_files_linux.cpp",
        "system_ram_linux.cpp",
    ],
    "oom_error": ["oom_error.cpp"],
    "ram_alloc/system": ["system_linux.cpp"],
    "ram_alloc/core": [
        "address_space.cpp",
        "allocator.cpp",
        "heap.cpp",
    ],
    "ram_alloc/torch": ["ram_alloc.cpp"],
    "vmm_alloc/driver": [
        "channel_linux.cpp",
        "cuda_driver.cpp",
        "nvml.cpp",
        "os_linux.cpp",
    ],
    "vmm_alloc/sim": [
        "backing_linux.cpp",
        "gpu.cpp",
        "memory.cpp",
        "queues.cpp",
    ],
    "vmm_alloc/core": [
        "address_space.cpp",
        "allocator.cpp",
        "arena.cpp",
        "deferred_frees.cpp",
        "device.cpp",
        "device_graphs.cpp",
        "device_lending.cpp",
        "device_recovery.cpp",
        "device_regions.cpp",
        "device_reports.cpp",
        "device_sharing.cpp",
        "device_spill.cpp",
        "device_timeline.cpp",
        "exports.cpp",
        "foresight.cpp",
        "habits.cpp",
        "heap.cpp",
        "heap_loans.cpp",
        "heap_moves.cpp",
        "imports.cpp",
        "mover.cpp",
        "neighbours.cpp",
        "output_plan.cpp",
        "pages.cpp",
        "pinned.cpp",
        "pinned_block.cpp",
        "placer.cpp",
        "placer_spill.cpp",
        "policy.cpp",
        "pool.cpp",
        "pools.cpp",
        "ram.cpp",
        "resources.cpp",
        "segments.cpp",
        "sharing.cpp",
        "shortage_text.cpp",
        "slabs.cpp",
        "stitch_plan.cpp",
        "streams.cpp",
        "timeline.cpp",
        "trends.cpp",
        "views.cpp",
    ],
    "vmm_alloc/ledger": [
        "ledger.cpp",
        "origins.cpp",
        "page_map.cpp",
        "python_stack.cpp",
        "trace.cpp",
    ],
    "vmm_alloc/api": [
        "graphs.cpp",
        "host_linux.cpp",
        "plugin.cpp",
        "pools.cpp",
        "ram.cpp",
        "sharing.cpp",
        "telemetry.cpp",
        "vmm_alloc.cpp",
    ],
    "vmm_alloc/torch": [
        "backend.cpp",
        "compat.cpp",
        "earlier_allocator.cpp",
        "earlier_pools.cpp",
        "entry.cpp",
        "history.cpp",
        "pools.cpp",
        "sharing.cpp",
        "snapshots.cpp",
        "statistics.cpp",
    ],
}

# `links` are loaded before the library is.
LIBRARIES = {
    "oom_error": {
        "folders": ["oom_error"],
        "standard": "c++20",
        "links": ["c10"],
        "oldest_torch": "2.3",
    },
    "ram_alloc": {
        "folders": ["base", "ram_alloc/system", "ram_alloc/core", "ram_alloc/torch"],
        "standard": "c++20",
        "links": ["c10"],
        "oldest_torch": "2.6",
    },
    "vmm_alloc": {
        "folders": ["base", "vmm_alloc/driver", "vmm_alloc/sim", "vmm_alloc/core", "vmm_alloc/ledger", "vmm_alloc/api"],
        "standard": "c++17",
        "links": [],
        "exports": "vmm_alloc/api/exports.lds",
    },
    "vmm_backend": {
        "folders": ["vmm_alloc/torch"],
        "standard": "c++20",
        "links": ["vmm_alloc", "c10", "c10_cuda"],
        "oldest_torch": "2.7",
    },
}

FLAGS = {
    "gcc": {
        "copts": ["-fvisibility=hidden", "-fvisibility-inlines-hidden"],
        "linkopts": ["-ldl", "-pthread"],
    },
    "msvc": {
        # /EHc would assume that no C function throws, and the plug-in's do. A constexpr std::mutex crashes with the older
        # msvcp140.dll that another package may have loaded.
        "copts": ["/EHs", "/EHc-", "/permissive-", "/utf-8", "/bigobj", "/DNOMINMAX", "/DWIN32_LEAN_AND_MEAN", "/D_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR"],
        "linkopts": [],
    },
}

# The torch ABIs. To add a release, add its row and run `python scripts/pin_torch.py`. The libraries are built against the
# wheel of `version` for `python`, and suit every patch release, Python and CUDA version.
TORCH_RELEASES = {
    "2.6": {"version": "2.6.0", "python": "3.11", "windows_cuda": "cu126"},
    "2.7": {"version": "2.7.1", "python": "3.11", "windows_cuda": "cu126"},
    "2.8": {"version": "2.8.0", "python": "3.11", "windows_cuda": "cu126"},
    "2.9": {"version": "2.9.1", "python": "3.11", "windows_cuda": "cu130"},
    "2.10": {"version": "2.10.0", "python": "3.11", "windows_cuda": "cu130"},
    "2.11": {"version": "2.11.0", "python": "3.11", "windows_cuda": "cu130"},
    "2.12": {"version": "2.12.1", "python": "3.11", "windows_cuda": "cu130"},
    "2.13": {"version": "2.13.0", "python": "3.11", "windows_cuda": "cu130"},
    "2.14": {"version": "2.14.1", "python": "3.11", "windows_cuda": "cu130"},
    "2.15": {"version": "2.15.0", "python": "3.11", "windows_cuda": "cu132"},
    "2.16": {"version": "2.16.0", "python": "3.11", "windows_cuda": "cu132"},
}
