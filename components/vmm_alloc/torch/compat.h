// Gives every torch release that the backend builds for the interface of the newest.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "components/base/torch/release.h"

namespace mmgp::binding {

namespace torch_api = c10::cuda::CUDACachingAllocator;

#if MMGP_TORCH_AT_LEAST(9)
using PoolId = c10::MempoolId_t;
#else
using PoolId = c10::cuda::MempoolId_t;
#endif
#if MMGP_TORCH_AT_LEAST(11)
using Annotation = c10::CachingDeviceAllocator::AnnotationEntry;
#else
using Annotation = torch_api::AnnotationEntry;
#endif
using UserAllocator = std::shared_ptr<torch_api::CUDAAllocator>;

// Parses PyTorch's allocator settings. This must come before mmgp is installed, because parsing a `backend:` setting
// asserts that it names the current allocator.
void parse_settings();
std::string settings_in_force();
double configured_fraction();
torch_api::TraceEntry::Action action_named(const std::string& name);
// Makes a trace entry, leaving out the fields that this torch release lacks.
torch_api::TraceEntry trace_entry(torch_api::TraceEntry::Action action, c10::DeviceIndex device, std::size_t address,
                                  std::size_t size, cudaStream_t stream, PoolId pool,
                                  std::shared_ptr<c10::GatheredContext> context, const std::string& compile_context,
                                  const std::string& metadata);
// Returns a MemPool's allocator under torch 2.7, which names it only while the pool is the thread's active one. Returns
// null in later releases.
UserAllocator late_allocator_of(PoolId pool);
// These functions call another allocator with this torch release's signatures, and leave out what the release lacks.
void empty_cache_of(torch_api::CUDAAllocator& allocator, PoolId pool);
torch_api::SnapshotInfo snapshot_of(torch_api::CUDAAllocator& allocator, PoolId pool, bool include_traces);
void retain_pool_of(torch_api::CUDAAllocator& allocator, c10::DeviceIndex device, PoolId pool, UserAllocator source);
void set_lending_of(torch_api::CUDAAllocator& allocator, c10::DeviceIndex device, PoolId pool, bool lends);
void forbid_splitting_of(torch_api::CUDAAllocator& allocator, c10::DeviceIndex device, PoolId pool);
void record_history_of(torch_api::CUDAAllocator& allocator, bool enabled, torch_api::CreateContextFn recorder,
                       std::size_t most_entries, torch_api::RecordContext when, bool clear,
                       const std::vector<std::string>& skipped);

// Each #if block declares the methods that a torch release added or changed, and forwards the older forms to them.
class VersionedAllocator : public torch_api::CUDAAllocator {
 public:
#if !MMGP_TORCH_AT_LEAST(8)
  virtual void emptyCache(PoolId pool) = 0;
  virtual void pushCompileContext(std::string& context) = 0;
  virtual void popCompileContext() = 0;
  void emptyCache() final { emptyCache(active_pool()); }
  torch_api::SnapshotInfo snapshot() final { return snapshot(active_pool(), true); }
  void ensureExistsAndIncrefPool(c10::DeviceIndex device, PoolId pool) final {
    createOrIncrefPool(device, pool, nullptr);
  }
  void recordHistory(bool enabled, torch_api::CreateContextFn recorder, std::size_t most_entries,
                     torch_api::RecordContext when) final {
    recordHistory(enabled, recorder, most_entries, when, false, {});
  }
  static PoolId active_pool();
#endif

#if MMGP_TORCH_AT_LEAST(10)
  std::vector<torch_api::StreamSegmentSize> getExpandableSegmentSizes(c10::DeviceIndex /*device*/) final { return {}; }
#else
  virtual std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex device) = 0;
  virtual void setNoSplit(c10::DeviceIndex device, PoolId pool) = 0;
  virtual void setUserMetadata(const std::string& metadata) = 0;
  virtual std::string getUserMetadata() = 0;
#endif

#if !MMGP_TORCH_AT_LEAST(11)
  virtual torch_api::SnapshotInfo snapshot(PoolId pool, bool include_traces) = 0;
  virtual void createOrIncrefPool(c10::DeviceIndex device, PoolId pool, UserAllocator allocator) = 0;
  virtual void setUseOnOOM(c10::DeviceIndex device, PoolId pool, bool use) = 0;
  virtual void recordHistory(bool enabled, torch_api::CreateContextFn recorder, std::size_t most_entries,
                             torch_api::RecordContext when, bool clear, const std::vector<std::string>& skipped) = 0;
#if MMGP_TORCH_AT_LEAST(8)
  torch_api::SnapshotInfo snapshot(PoolId pool) final { return snapshot(pool, true); }
  // The caller keeps the allocator alive, as it must under PyTorch's.
  void createOrIncrefPool(c10::DeviceIndex device, PoolId pool, CUDAAllocator* allocator) final {
    createOrIncrefPool(device, pool, UserAllocator(UserAllocator(), allocator));
  }
  void setUseOnOOM(c10::DeviceIndex device, PoolId pool) final { setUseOnOOM(device, pool, true); }
  void recordHistory(bool enabled, torch_api::CreateContextFn recorder, std::size_t most_entries,
                     torch_api::RecordContext when, bool clear) final {
    recordHistory(enabled, recorder, most_entries, when, clear, {});
  }
#endif
#endif

#if MMGP_TORCH_AT_LEAST(12)
  // Only PyTorch's `throw_on_cudamalloc_oom` setting rejects requests, so there is never anything to tell.
  void attachOomRejectionObserver(torch_api::OomRejectionObserver /*observer*/) final {}
#endif
};

}  // namespace mmgp::binding
