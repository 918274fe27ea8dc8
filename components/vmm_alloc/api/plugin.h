// The functions that PyTorch's CUDAPluggableAllocator takes. Their signatures are PyTorch's, so they have no handle,
// and they report failure by throwing: these are the only exceptions that leave the library.
#pragma once

#include <cstddef>

#include "components/vmm_alloc/api/vmm_alloc.h"

extern "C" {

// This must be called before any other plug-in function. `thrower` is mmgp_throw_out_of_memory, or null.
MMGP_API void mmgp_plugin_attach(mmgp_allocator* allocator, void (*thrower)(const char*));
MMGP_API void* mmgp_plugin_allocate(std::size_t size, int device, void* stream);
MMGP_API void mmgp_plugin_free(void* pointer, std::size_t size, int device, void* stream);
MMGP_API void mmgp_plugin_record_stream(void* pointer, void* stream);
MMGP_API void mmgp_plugin_empty_cache();
MMGP_API void mmgp_plugin_set_fraction(double fraction, int device);
// PyTorch's pool ID is a std::pair, which is passed like mmgp_pool. For `filter`, see cxx_runtime.h.
MMGP_API void mmgp_plugin_begin_pool(int device, mmgp_pool pool, void* filter);
MMGP_API void mmgp_plugin_end_pool(int device, mmgp_pool pool);
MMGP_API void mmgp_plugin_release_pool(int device, mmgp_pool pool);
}
