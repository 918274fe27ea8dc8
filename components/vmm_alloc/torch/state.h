// What the parts of the backend share.
#pragma once

#include <atomic>

#include "components/vmm_alloc/torch/earlier_pools.h"
#include "components/vmm_alloc/torch/history.h"

namespace mmgp::binding {

using c10::DeviceIndex;

struct BackendState {
  BackendState(mmgp_allocator* allocator, torch_api::CUDAAllocator* previous)
      : core(allocator), earlier(allocator, previous) {}

  // Throws PyTorch's error for a device that does not exist.
  DeviceIndex checked(DeviceIndex device) const {
    TORCH_CHECK(device >= 0 && device < device_count, "Invalid device argument ", static_cast<int>(device),
                ": there are ", device_count.load(), " devices, or CUDA has not started.");
    return device;
  }

  // These say whether a pool, or a block, belongs to the allocator that PyTorch had before mmgp.
  bool is_earlier(PoolId pool) { return earlier_pools.owns(pool, device_count); }
  bool is_earlier(const void* pointer) const {
    mmgp_piece block;
    return earlier.is_in_use() && mmgp_find_block(core, number(pointer), &block) == MMGP_INVALID_ARGUMENT;
  }

  mmgp_allocator* const core;
  EarlierAllocator earlier;
  EarlierPools earlier_pools{earlier};
  History history{core};
  std::atomic<int> device_count{0};
};

}  // namespace mmgp::binding
