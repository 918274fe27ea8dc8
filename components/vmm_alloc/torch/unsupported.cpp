// The parts of c10's interface that the backend refuses.
#include "components/vmm_alloc/torch/backend.h"

namespace mmgp::binding {
namespace {

[[noreturn]] void refuse(const char* feature) {
  C10_THROW_ERROR(NotImplementedError,
                  c10::str("This version of mmgp does not support ", feature,
                           ". Run without mmgp.install(), or with mmgp.allocator.install(\"expandable\")."));
}

constexpr const char* kPools = "CUDA graphs and memory pools";
constexpr const char* kSharing = "sharing CUDA tensors between processes";
constexpr const char* kHistory = "memory history and snapshots";

}  // namespace

void Backend::enable(bool caching) {
  if (!caching) refuse("turning the cache off");
}

void Backend::beginAllocateToPool(DeviceIndex, PoolId, std::function<bool(cudaStream_t)>) { refuse(kPools); }

// Destructors call these two after a refusal. No pool exists, so nothing is to be undone.
void Backend::endAllocateToPool(DeviceIndex, PoolId) {}
void Backend::releasePool(DeviceIndex, PoolId) {}

void Backend::createOrIncrefPool(DeviceIndex, PoolId, std::shared_ptr<CUDAAllocator>) { refuse(kPools); }

std::shared_ptr<torch_api::AllocatorState> Backend::getCheckpointState(DeviceIndex, PoolId) { refuse(kPools); }

torch_api::CheckpointDelta Backend::setCheckpointPoolState(DeviceIndex, std::shared_ptr<torch_api::AllocatorState>) {
  refuse(kPools);
}

void* Backend::getBaseAllocation(void*, std::size_t*) { refuse(kSharing); }

torch_api::ShareableHandle Backend::shareIpcHandle(void*) { refuse(kSharing); }

std::shared_ptr<void> Backend::getIpcDevPtr(std::string) { refuse(kSharing); }

torch_api::SnapshotInfo Backend::snapshot(PoolId, bool) { refuse(kHistory); }

void Backend::recordHistory(bool enabled, torch_api::CreateContextFn, std::size_t, torch_api::RecordContext, bool,
                            const std::vector<std::string>&) {
  if (enabled) refuse(kHistory);
}

void Backend::attachAllocatorTraceTracker(torch_api::AllocatorTraceTracker) { refuse("allocator trace trackers"); }

}  // namespace mmgp::binding
