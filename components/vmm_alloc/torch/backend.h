// c10's CUDAAllocator over the C ABI. It translates, and decides nothing.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "components/vmm_alloc/torch/earlier_pools.h"
#include "components/vmm_alloc/torch/history.h"

namespace mmgp::binding {

class Backend final : public VersionedAllocator {
 public:
  using DeviceIndex = c10::DeviceIndex;

  // There is one in a process, and it is never destroyed: tensors may outlive every static object.
  Backend(mmgp_allocator* core, CUDAAllocator* earlier);
  static Backend& installed();

  // Goes on from an earlier allocator that has started.
  void take_over();
  EarlierPools& earlier_pools() { return earlier_pools_; }
  // Gives one of the earlier allocator's blocks our deleter, by which inductor's graph trees know an owned block.
  void adopt(c10::DataPtr& pointer) const;

  std::string name() override { return "mmgp"; }
  void init(int device_count) override;
  bool initialized() override { return device_count_ > 0; }

  c10::DataPtr allocate(std::size_t size) override;
  void* raw_alloc(std::size_t size) override;
  void* raw_alloc_with_stream(std::size_t size, cudaStream_t stream) override;
  void raw_delete(void* pointer) override;
  c10::DeleterFnPtr raw_deleter() const override;
  using VersionedAllocator::recordStream;
  void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) override;
  void emptyCache(PoolId pool) override;

  double getMemoryFraction(DeviceIndex device) override;
  void setMemoryFraction(double fraction, DeviceIndex device) override;
  std::pair<std::size_t, std::size_t> getMemoryInfo(DeviceIndex device) override;
  void cacheInfo(DeviceIndex device, std::size_t* largest) override;
  torch_api::DeviceStats getDeviceStats(DeviceIndex device) override;
  void resetAccumulatedStats(DeviceIndex device) override;
  void resetPeakStats(DeviceIndex device) override;
  void attachOutOfMemoryObserver(torch_api::OutOfMemoryObserver observer) override;

  void enablePeerAccess(DeviceIndex accessor, DeviceIndex device) override;
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, std::size_t size,
                          cudaStream_t stream, bool peer_access) override;
  void copy_data(void* to, const void* from, std::size_t size) const override;

  // With the cache off, each block is an ordinary allocation that goes back at its free, as memory checkers need.
  void enable(bool caching) override { caching_ = caching; }
  bool isEnabled() const override { return caching_; }
  void* getBaseAllocation(void* pointer, std::size_t* size) override;

  // In pools.cpp.
  void beginAllocateToPool(DeviceIndex device, PoolId pool, std::function<bool(cudaStream_t)> filter) override;
  void endAllocateToPool(DeviceIndex device, PoolId pool) override;
  void releasePool(DeviceIndex device, PoolId pool) override;
  void createOrIncrefPool(DeviceIndex device, PoolId pool, UserAllocator allocator) override;
  int getPoolUseCount(DeviceIndex device, PoolId pool) override;
  void setUseOnOOM(DeviceIndex device, PoolId pool, bool use) override;
  void setNoSplit(DeviceIndex device, PoolId pool) override;
  bool checkPoolLiveAllocations(DeviceIndex device, PoolId pool, const std::unordered_set<void*>& expected) override;
  std::shared_ptr<torch_api::AllocatorState> getCheckpointState(DeviceIndex device, PoolId pool) override;
  torch_api::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                    std::shared_ptr<torch_api::AllocatorState> state) override;
#if MMGP_TORCH_AT_LEAST(13)
  c10::DataPtr allocateWithAddress(std::size_t size, void* address) override;
  void markCaptureBegin(DeviceIndex device) override;
  void markCaptureEnd(DeviceIndex device) override;
#endif
#if MMGP_TORCH_AT_LEAST(16)
  bool isCaptureContext(DeviceIndex device) override;
#endif

  // In snapshots.cpp.
  torch_api::SnapshotInfo snapshot(PoolId pool, bool include_traces) override;
  bool isHistoryEnabled() override { return history_.enabled(); }
  void recordHistory(bool enabled, torch_api::CreateContextFn recorder, std::size_t most_entries,
                     torch_api::RecordContext when, bool clear, const std::vector<std::string>& skipped) override;
  void attachAllocatorTraceTracker(torch_api::AllocatorTraceTracker tracker) override;
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    history_.annotate(metadata);
  }
  void pushCompileContext(std::string& context) override { History::labels().compile_contexts.push_back(context); }
  void popCompileContext() override;
  void setUserMetadata(const std::string& metadata) override { History::labels().metadata = metadata; }
  std::string getUserMetadata() override { return History::labels().metadata; }
#if MMGP_TORCH_AT_LEAST(12)
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override;
#endif
#if MMGP_TORCH_AT_LEAST(14)
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* pointer, const std::string& metadata) override;
#endif

  // In sharing.cpp.
  torch_api::ShareableHandle shareIpcHandle(void* pointer) override;
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override;

 private:
  bool is_earliers(PoolId pool) { return earlier_pools_.owns(pool, device_count_); }
  bool is_earliers(const void* pointer) const;
  DeviceIndex checked(DeviceIndex device) const;
  void* allocate_on(mmgp_stream stream, std::size_t size);
  c10::DataPtr allocate_at(std::uint64_t address, std::size_t size, mmgp_stream stream, const mmgp_pool* pool);
  [[noreturn]] void report_shortage(mmgp_stream stream, std::size_t size);

  mmgp_allocator* const core_;
  EarlierAllocator earlier_;
  EarlierPools earlier_pools_{earlier_};
  History history_{core_};
  std::atomic<bool> caching_{true};
  std::atomic<int> device_count_{0};
  std::atomic<int> captures_{0};  // On all devices. While there is none, the driver need not be asked.
  std::mutex observers_mutex_;
  std::vector<torch_api::OutOfMemoryObserver> observers_;
};

}  // namespace mmgp::binding
