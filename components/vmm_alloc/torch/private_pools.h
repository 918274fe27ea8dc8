// The pools of CUDA graphs and MemPool, and the checkpoints of inductor's graph trees.
//
// Each call goes to the core, or to the earlier allocator if the pool is that one's.
#pragma once

#include <unordered_set>

#include "components/vmm_alloc/torch/blocks.h"

namespace mmgp::binding {

class PrivatePools {
 public:
  PrivatePools(BackendState& state, Blocks& blocks) : state_(state), blocks_(blocks) {}

  // Between `begin` and `end`, the pool serves the streams that `filter` accepts.
  void begin(DeviceIndex device, PoolId pool, Filter filter);
  void end(DeviceIndex device, PoolId pool);

  void retain(DeviceIndex device, PoolId pool, UserAllocator allocator);
  void release(DeviceIndex device, PoolId pool);
  int use_count(DeviceIndex device, PoolId pool);
  void set_use_on_oom(DeviceIndex device, PoolId pool, bool use);
  void forbid_splitting(DeviceIndex device, PoolId pool);

  // Says whether the pool's live blocks are exactly these.
  bool has_only(DeviceIndex device, PoolId pool, const std::unordered_set<void*>& expected);
  std::shared_ptr<torch_api::AllocatorState> take_checkpoint(DeviceIndex device, PoolId pool);
  torch_api::CheckpointDelta restore(DeviceIndex device, std::shared_ptr<torch_api::AllocatorState> state);

#if MMGP_TORCH_AT_LEAST(13)
  c10::DataPtr allocate_at(std::size_t size, void* address);
  void note_capture_begin(DeviceIndex device);
  void note_capture_end(DeviceIndex device);
#endif
#if MMGP_TORCH_AT_LEAST(16)
  bool is_capturing(DeviceIndex device);
#endif

 private:
  BackendState& state_;
  Blocks& blocks_;
  // This counts the captures on all devices. While there is none, the driver need not be asked.
  std::atomic<int> captures_{0};
};

}  // namespace mmgp::binding
