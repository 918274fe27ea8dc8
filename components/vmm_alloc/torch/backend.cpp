#include "components/vmm_alloc/torch/backend.h"

#include <c10/core/impl/GPUTrace.h>
#include <c10/util/Backtrace.h>

#include "components/vmm_alloc/torch/statistics.h"

namespace mmgp::binding {
namespace {

constexpr std::size_t kFramesSearched = 32;

Backend* the_backend = nullptr;

void delete_block(void* pointer) { the_backend->raw_delete(pointer); }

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

void tell_profiler(void* pointer, std::int64_t change, const mmgp_receipt& receipt) {
  c10::reportMemoryUsageToProfiler(pointer, change, receipt.allocated, receipt.reserved,
                                   c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(receipt.device)));
}

void* announce(const mmgp_receipt& receipt) {
  void* pointer = pointer_to(receipt.address);
  tell_profiler(pointer, static_cast<std::int64_t>(receipt.size), receipt);
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace(); C10_UNLIKELY(sanitizer)) {
    (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, receipt.address);
  }
  return pointer;
}

}  // namespace

Backend::Backend(mmgp_allocator* core, CUDAAllocator* earlier) : core_(core), earlier_(core, earlier) {
  check(mmgp_set_collector(core, [](std::uint64_t, std::int32_t) { return shielded(make_room); }));
  check(mmgp_set_waiver(core, [] { return shielded(asks_for_a_convolutions_workspace); }));
  the_backend = this;
  const auto refresh = [] {
    the_backend->earlier_.refresh();
    return std::int32_t{0};
  };
  check(mmgp_set_refresher(core, [] { return shielded(decltype(refresh){}); }));
}

Backend& Backend::installed() { return *the_backend; }

void Backend::take_over() {
  init(c10::cuda::device_count());
  caching_ = earlier_.get().isEnabled();
  earlier_.keep_in_use(device_count_);
}

void Backend::adopt(c10::DataPtr& pointer) const {
  if (earlier_.is_native())
    static_cast<void>(pointer.compare_exchange_deleter(earlier_.get().raw_deleter(), &delete_block));
}

void Backend::init(int device_count) {
  const double fraction = configured_fraction();
  for (int device = device_count_; device < device_count; ++device) check(mmgp_set_fraction(core_, device, fraction));
  device_count_ = std::max(device_count_.load(), device_count);
  if (earlier_pools_.claims_all()) earlier_.keep_in_use(device_count_);
}

c10::DataPtr Backend::allocate(std::size_t size) {
  const DeviceIndex device = current_device();
  void* pointer = size == 0 ? nullptr : allocate_on(current_stream(device), size);
  return {pointer, pointer, &delete_block, c10::Device(c10::kCUDA, device)};
}

void* Backend::raw_alloc(std::size_t size) {
  return size == 0 ? nullptr : allocate_on(current_stream(current_device()), size);
}

void* Backend::raw_alloc_with_stream(std::size_t size, cudaStream_t stream) {
  if (size == 0) return nullptr;
  const mmgp_stream current = current_stream(current_device());
  const mmgp_stream other{number(stream), current.device, stream == nullptr ? 1 : 0};
  return allocate_on(other.handle == current.handle ? current : other, size);
}

void Backend::raw_delete(void* pointer) {
  if (!pointer) return;
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace(); C10_UNLIKELY(sanitizer)) {
    (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, number(pointer));
  }
  const History::Call call(history_, History::When::ALL);
  mmgp_receipt receipt;
  const mmgp_result result = mmgp_free(core_, number(pointer), &receipt);
  if (C10_UNLIKELY(result == MMGP_INVALID_ARGUMENT) && earlier_.is_in_use()) return earlier_.get().raw_delete(pointer);
  check(result);
  // If this fails, the block just stays cached.
  if (C10_UNLIKELY(receipt.plain) && !caching_) mmgp_empty_pool(core_, kPlainPool);
  if (receipt.size > 0) tell_profiler(pointer, -static_cast<std::int64_t>(receipt.size), receipt);
}

c10::DeleterFnPtr Backend::raw_deleter() const { return &delete_block; }

void Backend::recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) {
  const mmgp_result result = mmgp_record_stream(core_, number(pointer.get()), describe(stream));
  const bool has_our_deleter = pointer.get_deleter() == &delete_block;
  if (result == MMGP_INVALID_ARGUMENT && earlier_.is_in_use())
    return earlier_.record_stream(pointer, stream, has_our_deleter);
  // Sharing and DLPack give our blocks other deleters. Memory that is not ours is its owner's to keep alive.
  if (result != MMGP_INVALID_ARGUMENT || has_our_deleter) check(result);
}

void Backend::emptyCache(PoolId pool) {
  const History::Call call(history_, History::When::ALL);
  if (pool == PoolId{0, 0}) {
    earlier_pools_.give_back();
    return check(mmgp_empty_cache(core_));
  }
  if (is_earliers(pool)) return empty_cache_of(earlier_.get(), pool);
  // MemPool's destructor is the caller, so an exception would end the process.
  if (mmgp_empty_pool(core_, to_c(pool)) != MMGP_OK) {
    TORCH_WARN("mmgp kept a pool's memory: ", mmgp_last_error());
  }
}

// A block in pages is its own base: its neighbours are not its user's business.
void* Backend::getBaseAllocation(void* pointer, std::size_t* size) {
  if (is_earliers(pointer)) return earlier_.get().getBaseAllocation(pointer, size);
  mmgp_piece block;
  check(mmgp_find_block(core_, number(pointer), &block));
  const bool in_segment = block.container == MMGP_IN_SEGMENT;
  if (size) *size = in_segment ? block.whole_size : block.size;
  return in_segment ? pointer_to(block.whole_address) : pointer;
}

double Backend::getMemoryFraction(DeviceIndex device) {
  double fraction = 1;
  check(mmgp_get_fraction(core_, checked(device), &fraction));
  return fraction;
}

void Backend::setMemoryFraction(double fraction, DeviceIndex device) {
  check(mmgp_set_fraction(core_, checked(device), fraction));
  if (earlier_.is_native()) earlier_.get().setMemoryFraction(fraction, device);
}

std::pair<std::size_t, std::size_t> Backend::getMemoryInfo(DeviceIndex device) {
  mmgp_memory memory;
  check(mmgp_get_memory(core_, checked(device), &memory));
  return {memory.room, memory.total};
}

// cuDNN's callers pass in the largest size that they know of, or 0.
void Backend::cacheInfo(DeviceIndex device, std::size_t* largest) {
  std::uint64_t size = 0;
  check(mmgp_largest_block(core_, current_stream(checked(device)), &size));
  *largest = std::max<std::size_t>(*largest, size);
}

torch_api::DeviceStats Backend::getDeviceStats(DeviceIndex device) {
  mmgp_counters counters;
  check(mmgp_get_counters(core_, checked(device), &counters));
  return to_torch(counters, listed(mmgp_list_pools, core_, device));
}

void Backend::resetAccumulatedStats(DeviceIndex device) { check(mmgp_reset_totals(core_, checked(device))); }

void Backend::resetPeakStats(DeviceIndex device) { check(mmgp_reset_peaks(core_, checked(device))); }

void Backend::attachOutOfMemoryObserver(torch_api::OutOfMemoryObserver observer) {
  if (earlier_.is_native()) earlier_.get().attachOutOfMemoryObserver(observer);
  const std::lock_guard lock(observers_mutex_);
  observers_.push_back(std::move(observer));
}

void Backend::enablePeerAccess(DeviceIndex accessor, DeviceIndex device) {
  check(mmgp_enable_peer(core_, checked(device), checked(accessor)));
  earlier_.enable_peer_access(accessor, device);
}

// The driver's result codes are the runtime's too.
cudaError_t Backend::memcpyAsync(void* to, int to_device, const void* from, int from_device, std::size_t size,
                                 cudaStream_t stream, bool /*peer_access*/) {
  return static_cast<cudaError_t>(
      mmgp_copy(core_, to_device, number(to), number(from), size, {number(stream), from_device, 0}));
}

void Backend::copy_data(void* to, const void* from, std::size_t size) const {
  const mmgp_stream stream = current_stream(current_device());
  C10_CUDA_CHECK(static_cast<cudaError_t>(mmgp_copy(core_, stream.device, number(to), number(from), size, stream)));
}

c10::DeviceIndex Backend::checked(DeviceIndex device) const {
  TORCH_CHECK(device >= 0 && device < device_count_, "Invalid device argument ", static_cast<int>(device),
              ": there are ", device_count_.load(), " devices, or CUDA has not started.");
  return device;
}

bool Backend::is_earliers(const void* pointer) const {
  mmgp_piece block;
  return earlier_.is_in_use() && mmgp_find_block(core_, number(pointer), &block) == MMGP_INVALID_ARGUMENT;
}

void* Backend::allocate_on(mmgp_stream stream, std::size_t size) {
  // Libraries rely on a first tensor to give their thread a context.
  static thread_local bool adopted = false;
  if (C10_UNLIKELY(!adopted)) {
    check(mmgp_adopt_thread(core_, stream.device));
    adopted = true;
  }
  if (C10_UNLIKELY(earlier_.has_changed())) earlier_.refresh();
  if (earlier_pools_.takes(stream)) return earlier_.allocate(size, stream_at(stream.handle));
  const History::Call call(history_, History::When::STATE);
  mmgp_receipt receipt;
  const mmgp_result result = (caching_ ? mmgp_allocate : mmgp_allocate_plain)(core_, size, stream, &receipt);
  if (C10_UNLIKELY(result != MMGP_OK)) {
    if (result == MMGP_OUT_OF_MEMORY) report_shortage(stream, size);
    check(result);
  }
  return announce(receipt);
}

c10::DataPtr Backend::allocate_at(std::uint64_t address, std::size_t size, mmgp_stream stream, const mmgp_pool* pool) {
  mmgp_receipt receipt;
  check(mmgp_allocate_at(core_, address, size, stream, pool, &receipt));
  void* pointer = announce(receipt);
  return {pointer, pointer, &delete_block, c10::Device(c10::kCUDA, static_cast<DeviceIndex>(stream.device))};
}

void Backend::report_shortage(mmgp_stream stream, std::size_t size) {
  const auto device = static_cast<DeviceIndex>(stream.device);
  const std::string text = mmgp_last_error();
  mmgp_counters counters{};
  mmgp_memory memory{};
  if (mmgp_get_counters(core_, device, &counters) == MMGP_OK && mmgp_get_memory(core_, device, &memory) == MMGP_OK) {
    history_.note(torch_api::TraceEntry::OOM, memory.room, size, stream, {});
    c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(size), counters.allocated_bytes.all.current,
                                     counters.reserved_bytes.all.current, c10::Device(c10::kCUDA, device));
    std::unique_lock lock(observers_mutex_);
    const auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) observer(device, size, std::min(memory.limit, memory.total), memory.room);
  }
  C10_THROW_ERROR(OutOfMemoryError, text);
}

}  // namespace mmgp::binding
