"""The one description of the native libraries. Literals only: Bazel loads it, and mmgp.native.compiler parses it."""

# By folder under components/.
SOURCES = {
    "oom_error": ["oom_error.cpp"],
    "vmm_alloc/driver": [
        "channel_linux.cpp",
        "cuda_driver.cpp",
        "os_linux.cpp",
    ],
    "vmm_alloc/sim": [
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
        "device_reports.cpp",
        "device_sharing.cpp",
        "free_runs.cpp",
        "habits.cpp",
        "heap.cpp",
        "heap_loans.cpp",
        "imports.cpp",
        "output_plan.cpp",
        "pages.cpp",
        "placer.cpp",
        "policy.cpp",
        "pool.cpp",
        "pools.cpp",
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
    "vmm_alloc/api": [
        "graphs.cpp",
        "plugin.cpp",
        "pools.cpp",
        "sharing.cpp",
        "vmm_alloc.cpp",
    ],
    "vmm_alloc/torch": [
        "backend.cpp",
        "compat.cpp",
        "entry.cpp",
        "history.cpp",
        "pools.cpp",
        "sharing.cpp",
        "snapshots.cpp",
        "statistics.cpp",
    ],
}

LIBRARIES = {
    "oom_error": {
        "folders": ["oom_error"],
        "copts": ["-std=c++20", "-fvisibility=hidden"],
        "linkopts": ["-pthread"],
    },
    "vmm_alloc": {
        "folders": ["vmm_alloc/driver", "vmm_alloc/sim", "vmm_alloc/core", "vmm_alloc/api"],
        "copts": ["-std=c++17", "-fvisibility=hidden"],
        "linkopts": ["-ldl", "-pthread", "-Wl,-soname,libvmm_alloc.so"],
        "exports": "vmm_alloc/api/exports.lds",
    },
    "vmm_backend": {
        "folders": ["vmm_alloc/torch"],
        "copts": ["-std=c++20", "-fvisibility=hidden", "-fvisibility-inlines-hidden"],
        "linkopts": ["-pthread"],
    },
}
