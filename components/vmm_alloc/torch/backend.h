// c10's CUDAAllocator over the C ABI. It passes each call on to one of its parts or to the core, and decides nothing.
#pragma once

#include "components/vmm_alloc/torch/private_pools.h"
#include "components/vmm_alloc/torch/sharing.h"
#include "components/vmm_alloc/torch/snapshots.h"

namespace mmgp::binding {

class Backend final : public VersionedAllocator {
 public:
  // A process has one Backend, which is never destroyed: tensors may outlive every static object.
  Backend(mmgp_allocator* core, CUDAAllocator* earlier);
  static Backend& installed();

  // Takes over from an earlier allocator that has already been initialized, and so may hold tensors.
  void take_over();
  EarlierPools& earlier_pools() { return state_.earlier_pools; }
  Blocks& blocks() { return blocks_; }

  std::string name() override { return "mmgp"; }
  void init(int device_count) override;
  bool initialized() override { return state_.device_count > 0; }

  c10::DataPtr allocate(std::size_t size) override { return blocks_.allocate(size); }
  void* raw_alloc(std::size_t size) override;
  void* raw_alloc_with_stream(std::size_t size, cudaStream_t stream) override;
  void raw_delete(void* pointer) override { blocks_.free(pointer); }
  c10::DeleterFnPtr raw_deleter() const override { return &Blocks::delete_block; }
  using VersionedAllocator::recordStream;
  void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) override {
    blocks_.record_stream(pointer, stream);
  }
  void emptyCache(PoolId pool) override;

  double getMemoryFraction(DeviceIndex device) override;
  void setMemoryFraction(double fraction, DeviceIndex device) override;
  std::pair<std::size_t, std::size_t> getMemoryInfo(DeviceIndex device) override;
  void cacheInfo(DeviceIndex device, std::size_t* largest) override;
  torch_api::DeviceStats getDeviceStats(DeviceIndex device) override;
  void resetAccumulatedStats(DeviceIndex device) override;
  void resetPeakStats(DeviceIndex device) override;
  void attachOutOfMemoryObserver(torch_api::OutOfMemoryObserver observer) override {
    blocks_.add_oom_observer(std::move(observer));
  }

  void enablePeerAccess(DeviceIndex accessor, DeviceIndex device) override;
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, std::size_t size,
                          cudaStream_t stream, bool peer_access) override;
  void copy_data(void* to, const void* from, std::size_t size) const override;

  void enable(bool caching) override { blocks_.set_caching(caching); }
  bool isEnabled() const override { return blocks_.is_caching(); }
  void* getBaseAllocation(void* pointer, std::size_t* size) override { return blocks_.base_of(pointer, size); }

  void beginAllocateToPool(DeviceIndex device, PoolId pool, std::function<bool(cudaStream_t)> filter) override {
    pools_.begin(device, pool, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex device, PoolId pool) override { pools_.end(device, pool); }
  void releasePool(DeviceIndex device, PoolId pool) override { pools_.release(device, pool); }
  void createOrIncrefPool(DeviceIndex device, PoolId pool, UserAllocator allocator) override {
    pools_.retain(device, pool, std::move(allocator));
  }
  int getPoolUseCount(DeviceIndex device, PoolId pool) override { return pools_.use_count(device, pool); }
  void setUseOnOOM(DeviceIndex device, PoolId pool, bool use) override { pools_.set_use_on_oom(device, pool, use); }
  void setNoSplit(DeviceIndex device, PoolId pool) override { pools_.forbid_splitting(device, pool); }
  bool checkPoolLiveAllocations(DeviceIndex device, PoolId pool, const std::unordered_set<void*>& expected) override {
    return pools_.has_only(device, pool, expected);
  }
  std::shared_ptr<torch_api::AllocatorState> getCheckpointState(DeviceIndex device, PoolId pool) override {
    return pools_.take_checkpoint(device, pool);
  }
  torch_api::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                    std::shared_ptr<torch_api::AllocatorState> state) override {
    return pools_.restore(device, std::move(state));
  }
#if MMGP_TORCH_AT_LEAST(13)
  c10::DataPtr allocateWithAddress(std::size_t size, void* address) override {
    return pools_.allocate_at(size, address);
  }
  void markCaptureBegin(DeviceIndex device) override { pools_.note_capture_begin(device); }
  void markCaptureEnd(DeviceIndex device) override { pools_.note_capture_end(device); }
#endif
#if MMGP_TORCH_AT_LEAST(16)
  bool isCaptureContext(DeviceIndex device) override { return pools_.is_capturing(device); }
#endif

  torch_api::SnapshotInfo snapshot(PoolId pool, bool include_traces) override {
    return take_snapshot(state_, pool, include_traces);
  }
  bool isHistoryEnabled() override { return state_.history.enabled(); }
  void recordHistory(bool enabled, torch_api::CreateContextFn recorder, std::size_t most_entries,
                     torch_api::RecordContext when, bool clear, const std::vector<std::string>& skipped) override;
  void attachAllocatorTraceTracker(torch_api::AllocatorTraceTracker tracker) override;
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    state_.history.annotate(metadata);
  }
  void pushCompileContext(std::string& context) override { History::labels().compile_contexts.push_back(context); }
  void popCompileContext() override;
  void setUserMetadata(const std::string& metadata) override { History::labels().metadata = metadata; }
  std::string getUserMetadata() override { return History::labels().metadata; }
#if MMGP_TORCH_AT_LEAST(12)
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override {
    return context_of_block(state_, pointer);
  }
#endif
#if MMGP_TORCH_AT_LEAST(14)
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* pointer, const std::string& metadata) override {
    annotate_block(state_, pointer, metadata);
  }
#endif

  torch_api::ShareableHandle shareIpcHandle(void* pointer) override { return share_block(state_, pointer); }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return open_shared_block(state_, std::move(handle));
  }

 private:
  BackendState state_;
  Blocks blocks_{state_};
  PrivatePools pools_{state_, blocks_};
};

}  // namespace mmgp::binding
