#include "components/vmm_alloc/torch/compat.h"

// c10's inline `getMemoryInfo` and `isCaptureContext`, which we override, are still linked in and call these two CUDA
// functions. With hidden stubs of our own, the library imports nothing from the CUDA runtime, and so suits every CUDA
// version of a torch release.
extern "C" cudaError_t cudaMemGetInfo(size_t* /*free*/, size_t* /*total*/) { return cudaErrorNotSupported; }
extern "C" cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* /*status*/) {
  return cudaErrorNotSupported;
}

namespace mmgp::binding {

void parse_settings() { torch_api::CUDAAllocatorConfig::instance(); }

std::string settings_in_force() {
#if MMGP_TORCH_AT_LEAST(10)
  return c10::CachingAllocator::getAllocatorSettings();
#else
  return torch_api::CUDAAllocatorConfig::last_allocator_settings();
#endif
}

double configured_fraction() {
#if MMGP_TORCH_AT_LEAST(10)
  return torch_api::CUDAAllocatorConfig::per_process_memory_fraction();
#else
  return 1;
#endif
}

torch_api::TraceEntry::Action action_named(const std::string& name) {
#if MMGP_TORCH_AT_LEAST(11)
  return c10::CachingDeviceAllocator::parseTraceEntryAction(name);
#else
  TORCH_CHECK(false, "This release of PyTorch cannot skip the action ", name);
#endif
}

torch_api::TraceEntry trace_entry(torch_api::TraceEntry::Action action, c10::DeviceIndex device, std::size_t address,
                                  std::size_t size, cudaStream_t stream, [[maybe_unused]] PoolId pool,
                                  std::shared_ptr<c10::GatheredContext> context,
                                  [[maybe_unused]] const std::string& compile_context,
                                  [[maybe_unused]] const std::string& metadata) {
  const auto now = c10::getApproximateTime();
#if MMGP_TORCH_AT_LEAST(10)
  return {action, device, address, size, stream, pool, now, std::move(context), compile_context, metadata};
#elif MMGP_TORCH_AT_LEAST(8)
  return {action, device, address, size, stream, pool, now, std::move(context), compile_context};
#else
  return {action, device, address, size, stream, now, std::move(context)};
#endif
}

void empty_cache_of(torch_api::CUDAAllocator& allocator, [[maybe_unused]] PoolId pool) {
#if MMGP_TORCH_AT_LEAST(8)
  allocator.emptyCache(pool);
#else
  allocator.emptyCache();
#endif
}

torch_api::SnapshotInfo snapshot_of(torch_api::CUDAAllocator& allocator, [[maybe_unused]] PoolId pool,
                                    [[maybe_unused]] bool include_traces) {
#if MMGP_TORCH_AT_LEAST(11)
  return allocator.snapshot(pool, include_traces);
#elif MMGP_TORCH_AT_LEAST(8)
  return allocator.snapshot(pool);
#else
  return allocator.snapshot();
#endif
}

void retain_pool_of(torch_api::CUDAAllocator& allocator, c10::DeviceIndex device, PoolId pool,
                    [[maybe_unused]] UserAllocator source) {
#if MMGP_TORCH_AT_LEAST(11)
  allocator.createOrIncrefPool(device, pool, std::move(source));
#elif MMGP_TORCH_AT_LEAST(8)
  allocator.createOrIncrefPool(device, pool, source.get());
#else
  allocator.ensureExistsAndIncrefPool(device, pool);
#endif
}

void set_lending_of([[maybe_unused]] torch_api::CUDAAllocator& allocator, [[maybe_unused]] c10::DeviceIndex device,
                    [[maybe_unused]] PoolId pool, [[maybe_unused]] bool lends) {
#if MMGP_TORCH_AT_LEAST(11)
  allocator.setUseOnOOM(device, pool, lends);
#elif MMGP_TORCH_AT_LEAST(8)
  allocator.setUseOnOOM(device, pool);
#endif
}

void forbid_splitting_of([[maybe_unused]] torch_api::CUDAAllocator& allocator, [[maybe_unused]] c10::DeviceIndex device,
                         [[maybe_unused]] PoolId pool) {
#if MMGP_TORCH_AT_LEAST(10)
  allocator.setNoSplit(device, pool);
#endif
}

void record_history_of(torch_api::CUDAAllocator& allocator, bool enabled, torch_api::CreateContextFn recorder,
                       std::size_t most_entries, torch_api::RecordContext when, [[maybe_unused]] bool clear,
                       [[maybe_unused]] const std::vector<std::string>& skipped) {
#if MMGP_TORCH_AT_LEAST(11)
  allocator.recordHistory(enabled, recorder, most_entries, when, clear, skipped);
#elif MMGP_TORCH_AT_LEAST(8)
  allocator.recordHistory(enabled, recorder, most_entries, when, clear);
#else
  allocator.recordHistory(enabled, recorder, most_entries, when);
#endif
}

#if MMGP_TORCH_AT_LEAST(8)
UserAllocator late_allocator_of(PoolId /*pool*/) { return nullptr; }
#else
UserAllocator late_allocator_of(PoolId pool) {
  c10::cuda::MemPool* active = c10::cuda::MemPoolContext::getActiveMemPool();
  return {UserAllocator(), active && active->id() == pool ? active->allocator() : nullptr};
}

PoolId VersionedAllocator::active_pool() {
  c10::cuda::MemPool* active = c10::cuda::MemPoolContext::getActiveMemPool();
  return active ? active->id() : PoolId{0, 0};
}
#endif

}  // namespace mmgp::binding
