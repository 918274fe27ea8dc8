"""The one description of the native libraries. Literals only: Bazel loads it, and mmgp.native.compiler parses it."""

# By folder under components/. On Windows, a file named *_windows.cpp takes the place of its *_linux.cpp.
SOURCES = {
    "base": [
        "free_runs.cpp",
        "system_files_linux.cpp",
        "system_ram_linux.cpp",
    ],
    "oom_error": ["oom_error.cpp"],
    "pager": [
        "addresses.cpp",
        "entry.cpp",
        "hidden_operators.cpp",
        "operator_hook.cpp",
        "operator_rules.cpp",
        "session.cpp",
        "tracked_storage.cpp",
    ],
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
    "vmm_alloc/core/common": [
        "oom_message.cpp",
        "policy.cpp",
    ],
    "vmm_alloc/core/streams": [
        "device_timeline.cpp",
        "streams.cpp",
        "timeline.cpp",
    ],
    "vmm_alloc/core/host": [
        "pinned_block.cpp",
        "pinned_budget.cpp",
        "pinned_heap.cpp",
    ],
    "vmm_alloc/core/vm": [
        "address_space.cpp",
        "imports.cpp",
        "mover.cpp",
        "neighbours.cpp",
        "pages.cpp",
        "resources.cpp",
        "views.cpp",
    ],
    "vmm_alloc/core/heap": [
        "arena.cpp",
        "caching_model.cpp",
        "growth_detector.cpp",
        "heap.cpp",
        "loans.cpp",
        "mapping_meter.cpp",
        "page_supply.cpp",
        "placement_cache.cpp",
        "placer.cpp",
        "run_index.cpp",
        "slabs.cpp",
        "stitch_plan.cpp",
    ],
    "vmm_alloc/core/pool": [
        "deferred_frees.cpp",
        "device_state.cpp",
        "lifetime_predictor.cpp",
        "pool.cpp",
        "pools.cpp",
        "segments.cpp",
    ],
    "vmm_alloc/core/graphs": [
        "lending.cpp",
        "output_plan.cpp",
        "output_plans.cpp",
    ],
    "vmm_alloc/core/ipc": [
        "exports.cpp",
        "shared_blocks.cpp",
    ],
    "vmm_alloc/core/pressure": [
        "paging_room.cpp",
        "reclaimer.cpp",
        "regions.cpp",
        "spiller.cpp",
    ],
    "vmm_alloc/core/device": [
        "allocator.cpp",
        "device.cpp",
        "pinned.cpp",
        "pinned_cache.cpp",
        "reports.cpp",
        "sharing.cpp",
    ],
    "vmm_alloc/paging/forecast": [
        "costs.cpp",
        "history.cpp",
        "loop_finder.cpp",
        "predictor.cpp",
        "sweep.cpp",
    ],
    "vmm_alloc/paging/transfer": [
        "bus.cpp",
        "job_streams.cpp",
        "moves.cpp",
        "registry.cpp",
        "stopwatch.cpp",
        "twin_heap.cpp",
    ],
    "vmm_alloc/paging/planner": [
        "agenda.cpp",
        "evictor.cpp",
        "planner.cpp",
        "twin_supply.cpp",
    ],
    "vmm_alloc/paging": [
        "operator_steps.cpp",
        "pager.cpp",
        "use_recorder.cpp",
    ],
    "vmm_alloc/paging/replay": ["replay.cpp"],
    "vmm_alloc/ledger": [
        "ledger.cpp",
        "origins.cpp",
        "page_map.cpp",
        "python_stack.cpp",
        "trace.cpp",
    ],
    "vmm_alloc/api": [
        "cxx_runtime_linux.cpp",
        "graphs.cpp",
        "paging.cpp",
        "pinned_cache.cpp",
        "plugin.cpp",
        "pools.cpp",
        "ram.cpp",
        "sharing.cpp",
        "telemetry.cpp",
        "vmm_alloc.cpp",
    ],
    "vmm_alloc/torch": [
        "backend.cpp",
        "blocks.cpp",
        "compat.cpp",
        "earlier_allocator.cpp",
        "earlier_pools.cpp",
        "entry.cpp",
        "history.cpp",
        "host_allocator.cpp",
        "private_pools.cpp",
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
    "pager": {
        "folders": ["pager"],
        "standard": "c++20",
        "links": ["vmm_alloc", "c10", "c10_cuda", "torch_cpu"],
        "defines": ["NDEBUG"],  # The layout of at::RecordFunction depends on it.
        "oldest_torch": "2.7",
    },
    "ram_alloc": {
        "folders": ["base", "ram_alloc/system", "ram_alloc/core", "ram_alloc/torch"],
        "standard": "c++20",
        "links": ["c10"],
        "oldest_torch": "2.6",
    },
    "vmm_alloc": {
        "folders": [
            "base",
            "vmm_alloc/driver",
            "vmm_alloc/sim",
            "vmm_alloc/core/common",
            "vmm_alloc/core/streams",
            "vmm_alloc/core/host",
            "vmm_alloc/core/vm",
            "vmm_alloc/core/heap",
            "vmm_alloc/core/pool",
            "vmm_alloc/core/graphs",
            "vmm_alloc/core/ipc",
            "vmm_alloc/core/pressure",
            "vmm_alloc/core/device",
            "vmm_alloc/paging/forecast",
            "vmm_alloc/paging/transfer",
            "vmm_alloc/paging/planner",
            "vmm_alloc/paging",
            "vmm_alloc/paging/replay",
            "vmm_alloc/ledger",
            "vmm_alloc/api",
        ],
        "standard": "c++17",
        "links": [],
        "exports": "vmm_alloc/api/exports.lds",
    },
    "vmm_backend": {
        "folders": ["vmm_alloc/torch"],
        "standard": "c++20",
        "links": ["vmm_alloc", "c10", "c10_cuda", "torch_cpu"],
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
