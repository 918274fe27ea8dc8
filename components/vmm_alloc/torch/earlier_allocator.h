// The allocator that PyTorch had before mmgp.
//
// If CUDA had started, it still owns the tensors that it made. Each of those has its deleter, so their frees never come
// here: it tells of them through a trace tracker, and its figures are then passed to the core.
#pragma once

#include <atomic>
#include <vector>

#include "components/base/mutex.h"
#include "components/vmm_alloc/torch/translate.h"

namespace mmgp::binding {

// The name under which the earlier allocator finds mmgp among PyTorch's ways to free memory.
constexpr const char* kFreeMemoryCallbackName = "mmgp";

class EarlierAllocator {
 public:
  using Allocator = torch_api::CUDAAllocator;

  EarlierAllocator(mmgp_allocator* core, Allocator* allocator);

  Allocator& get() const { return *allocator_; }
  // Returns the earlier allocator, after initializing it if need be. That takes no memory.
  Allocator& started(int device_count);
  void enable_peer_access(c10::DeviceIndex accessor, c10::DeviceIndex device);

  // Marks the earlier allocator as one that may hold tensors from now on.
  void keep_in_use(int device_count);
  bool is_in_use() const { return device_count_ > 0; }
  // PyTorch's default allocator is the only one with pools, snapshots and trackers, and a user's has no figures.
  bool is_native() const { return kind_ == Kind::kNative && is_in_use(); }
  bool is_pluggable() const { return kind_ == Kind::kPluggable && is_in_use(); }

  bool has_changed() const { return has_changed_.load(std::memory_order_relaxed); }
  // Passes the earlier allocator's statistics to the core.
  void refresh();
  // Allocates in one of the earlier allocator's pools. mmgp's VRAM limit still applies.
  void* allocate(std::size_t size, cudaStream_t stream);
  // Empties the earlier allocator's cache if that may have grown, and says whether VRAM came back. No capture may be
  // under way.
  bool give_back();
  void note_pool_released();

  // Records a stream on a block that is not the core's.
  void record_stream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream, bool has_our_deleter) const;
  void add_to(torch_api::SnapshotInfo& snapshot, PoolId pool, bool include_traces) const;

 private:
  enum class Kind { kNative, kAsync, kPluggable };
  // These are the allocated and the reserved bytes, summed over all devices.
  using Totals = std::pair<std::uint64_t, std::uint64_t>;

  Totals pass_figures(bool with_peaks) MMGP_REQUIRES(mutex_);

  mmgp_allocator* const core_;
  Allocator* const allocator_;
  const Kind kind_;
  std::atomic<int> device_count_{0};
  std::atomic<bool> has_changed_{false};
  Mutex mutex_;  // This lock is taken before the earlier allocator's locks and the core's.
  // These (accessor, device) pairs wait for the earlier allocator to start.
  std::vector<std::pair<c10::DeviceIndex, c10::DeviceIndex>> peers_ MMGP_GUARDED_BY(mutex_);
  // These are the figures last passed to the core, for each device.
  std::vector<mmgp_inherited> passed_ MMGP_GUARDED_BY(mutex_);
  Totals after_emptying_ MMGP_GUARDED_BY(mutex_);
};

}  // namespace mmgp::binding
