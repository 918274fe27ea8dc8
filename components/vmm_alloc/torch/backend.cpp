#include "components/vmm_alloc/torch/backend.h"

#include <c10/util/Backtrace.h>

#include "components/vmm_alloc/torch/statistics.h"

namespace mmgp::binding {
namespace {

constexpr std::size_t kFramesSearched = 32;

Backend* the_backend = nullptr;

std::int64_t make_room() {
  if (the_backend->earlier_pools().give_back()) return 1;
  bool freed = false;
  for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    if (name == kFreeMemoryCallbackName) continue;
    freed = c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute() || freed;
  }
  return freed ? 1 : 0;
}

// After a refusal, cuDNN's convolutions go on to their next plan. Nothing but the stack says who asks: for a tensor,
// the innermost exported function of ATen's is one that makes or resizes it. Windows names a hidden function after the
// nearest export, so its stacks cannot tell, and their form matches nothing here.
std::int32_t asks_for_a_convolutions_workspace() {
  const std::string stack = c10::get_backtrace(0, kFramesSearched);
  const std::size_t innermost = stack.find(": at::");
  for (const std::string_view name : {": at::native::cudnn_convolution", ": at::native::convolution_backward("}) {
    if (innermost != std::string::npos && stack.compare(innermost, name.size(), name) == 0) return 1;
  }
  return 0;
}

}  // namespace

Backend::Backend(mmgp_allocator* core, CUDAAllocator* earlier) : state_(core, earlier) {
  check(mmgp_set_collector(core, [](std::uint64_t, std::int32_t) { return shielded(make_room); }));
  check(mmgp_set_waiver(core, [] { return shielded(asks_for_a_convolutions_workspace); }));
  the_backend = this;
  const auto refresh = [] {
    the_backend->state_.earlier.refresh();
    return std::int32_t{0};
  };
  check(mmgp_set_refresher(core, [] { return shielded(decltype(refresh){}); }));
}

Backend& Backend::installed() { return *the_backend; }

void Backend::take_over() {
  init(c10::cuda::device_count());
  blocks_.set_caching(state_.earlier.get().isEnabled());
  state_.earlier.keep_in_use(state_.device_count);
}

void Backend::init(int device_count) {
  const double fraction = configured_fraction();
  for (int device = state_.device_count; device < device_count; ++device)
    check(mmgp_set_fraction(state_.core, device, fraction));
  state_.device_count = std::max(state_.device_count.load(), device_count);
  if (state_.earlier_pools.claims_all()) state_.earlier.keep_in_use(state_.device_count);
}

void* Backend::raw_alloc(std::size_t size) {
  return size == 0 ? nullptr : blocks_.allocate_on(current_stream(current_device()), size);
}

void* Backend::raw_alloc_with_stream(std::size_t size, cudaStream_t stream) {
  if (size == 0) return nullptr;
  const mmgp_stream current = current_stream(current_device());
  const mmgp_stream other{number(stream), current.device, stream == nullptr ? 1 : 0};
  return blocks_.allocate_on(other.handle == current.handle ? current : other, size);
}

void Backend::emptyCache(PoolId pool) {
  const History::Call call(state_.history, History::When::ALL);
  if (pool == PoolId{0, 0}) {
    state_.earlier_pools.give_back();
    return check(mmgp_empty_cache(state_.core));
  }
  if (state_.is_earlier(pool)) return empty_cache_of(state_.earlier.get(), pool);
  // MemPool's destructor is the caller, so an exception would end the process.
  if (mmgp_empty_pool(state_.core, to_c(pool)) != MMGP_OK) {
    TORCH_WARN("mmgp kept a pool's memory: ", mmgp_last_error());
  }
}

double Backend::getMemoryFraction(DeviceIndex device) {
  double fraction = 1;
  check(mmgp_get_fraction(state_.core, state_.checked(device), &fraction));
  return fraction;
}

void Backend::setMemoryFraction(double fraction, DeviceIndex device) {
  check(mmgp_set_fraction(state_.core, state_.checked(device), fraction));
  if (state_.earlier.is_native()) state_.earlier.get().setMemoryFraction(fraction, device);
}

std::pair<std::size_t, std::size_t> Backend::getMemoryInfo(DeviceIndex device) {
  mmgp_memory memory;
  check(mmgp_get_memory(state_.core, state_.checked(device), &memory));
  return {memory.room, memory.total};
}

// cuDNN's callers pass in the largest size that they know of, or 0.
void Backend::cacheInfo(DeviceIndex device, std::size_t* largest) {
  std::uint64_t size = 0;
  check(mmgp_largest_block(state_.core, current_stream(state_.checked(device)), &size));
  *largest = std::max<std::size_t>(*largest, size);
}

torch_api::DeviceStats Backend::getDeviceStats(DeviceIndex device) {
  mmgp_counters counters;
  check(mmgp_get_counters(state_.core, state_.checked(device), &counters));
  return to_torch(counters, listed(mmgp_list_pools, state_.core, device));
}

void Backend::resetAccumulatedStats(DeviceIndex device) {
  check(mmgp_reset_totals(state_.core, state_.checked(device)));
}

void Backend::resetPeakStats(DeviceIndex device) { check(mmgp_reset_peaks(state_.core, state_.checked(device))); }

void Backend::enablePeerAccess(DeviceIndex accessor, DeviceIndex device) {
  check(mmgp_enable_peer(state_.core, state_.checked(device), state_.checked(accessor)));
  state_.earlier.enable_peer_access(accessor, device);
}

// The driver's result codes are the runtime's too.
cudaError_t Backend::memcpyAsync(void* to, int to_device, const void* from, int from_device, std::size_t size,
                                 cudaStream_t stream, bool /*peer_access*/) {
  return static_cast<cudaError_t>(
      mmgp_copy(state_.core, to_device, number(to), number(from), size, {number(stream), from_device, 0}));
}

void Backend::copy_data(void* to, const void* from, std::size_t size) const {
  const mmgp_stream stream = current_stream(current_device());
  C10_CUDA_CHECK(
      static_cast<cudaError_t>(mmgp_copy(state_.core, stream.device, number(to), number(from), size, stream)));
}

void Backend::recordHistory(bool enabled, torch_api::CreateContextFn recorder, std::size_t most_entries,
                            torch_api::RecordContext when, bool clear, const std::vector<std::string>& skipped) {
  state_.history.configure(enabled, recorder, most_entries, when, clear, skipped);
  if (state_.earlier.is_native())
    record_history_of(state_.earlier.get(), enabled, recorder, most_entries, when, clear, skipped);
}

void Backend::attachAllocatorTraceTracker(torch_api::AllocatorTraceTracker tracker) {
  if (state_.earlier.is_native()) state_.earlier.get().attachAllocatorTraceTracker(tracker);
  state_.history.add_tracker(std::move(tracker));
}

void Backend::popCompileContext() {
  auto& contexts = History::labels().compile_contexts;
  if (!contexts.empty()) contexts.pop_back();
}

}  // namespace mmgp::binding
