#pragma once

#include "components/vmm_alloc/torch/translate.h"

namespace mmgp::binding {

// Converts our counters to PyTorch's statistics. Its small pool is our slabs, and its segments are our slabs and pages.
c10::CachingDeviceAllocator::DeviceStats to_torch(const mmgp_counters& counters,
                                                  const std::vector<mmgp_pool_info>& pools);

}  // namespace mmgp::binding
