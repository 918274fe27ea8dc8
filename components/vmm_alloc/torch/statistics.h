#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "components/vmm_alloc/api/vmm_alloc.h"

namespace mmgp::binding {

// Our counters under PyTorch's names. Its small pool is our slabs, and its segments are our slabs and pages.
c10::CachingDeviceAllocator::DeviceStats to_torch(const mmgp_counters& counters);

}  // namespace mmgp::binding
