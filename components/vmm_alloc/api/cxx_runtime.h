// The two C++ constructs that PyTorch's plug-in hook forces across the library's border. PyTorch's C++ runtime need not
// be this library's: a release build has a private one, and on Windows it may come from another compiler.
#pragma once

#include "components/vmm_alloc/api/vmm_alloc.h"

namespace mmgp::host {

// Throws a std::runtime_error of PyTorch's runtime, or of ours if that is not loaded. Another compiler's exception may
// run no destructors, so no frame of ours that it leaves may have any.
[[noreturn]] void throw_runtime_error(const char* text);

// Makes the route that sends a capture's allocations to its pool. `filter` is a std::function<bool(cudaStream_t)> that
// was passed by value, and so arrives as an address.
mmgp_route route_of(void* filter);

}  // namespace mmgp::host
