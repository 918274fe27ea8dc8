#include "components/vmm_alloc/torch/blocks.h"

#include <c10/core/impl/GPUTrace.h>

namespace mmgp::binding {
namespace {

Blocks* the_blocks = nullptr;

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

Blocks::Blocks(BackendState& state) : state_(state) { the_blocks = this; }

void Blocks::delete_block(void* pointer) { the_blocks->free(pointer); }

c10::DataPtr Blocks::allocate(std::size_t size) {
  const DeviceIndex device = current_device();
  void* pointer = size == 0 ? nullptr : allocate_on(current_stream(device), size);
  return {pointer, pointer, &delete_block, c10::Device(c10::kCUDA, device)};
}

void* Blocks::allocate_on(mmgp_stream stream, std::size_t size) {
  // Libraries rely on a first tensor to give their thread a context.
  static thread_local bool adopted = false;
  if (C10_UNLIKELY(!adopted)) {
    check(mmgp_adopt_thread(state_.core, stream.device));
    adopted = true;
  }
  if (C10_UNLIKELY(state_.earlier.has_changed())) state_.earlier.refresh();
  if (state_.earlier_pools.takes(stream)) return state_.earlier.allocate(size, stream_at(stream.handle));
  const History::Call call(state_.history, History::When::STATE);
  mmgp_receipt receipt;
  const mmgp_result result = (caching_ ? mmgp_allocate : mmgp_allocate_plain)(state_.core, size, stream, &receipt);
  if (C10_UNLIKELY(result != MMGP_OK)) {
    if (result == MMGP_OUT_OF_MEMORY) report_shortage(stream, size);
    check(result);
  }
  return announce(receipt);
}

c10::DataPtr Blocks::allocate_at(std::uint64_t address, std::size_t size, mmgp_stream stream, const mmgp_pool* pool) {
  mmgp_receipt receipt;
  check(mmgp_allocate_at(state_.core, address, size, stream, pool, &receipt));
  void* pointer = announce(receipt);
  return {pointer, pointer, &delete_block, c10::Device(c10::kCUDA, static_cast<DeviceIndex>(stream.device))};
}

void Blocks::free(void* pointer) {
  if (!pointer) return;
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace(); C10_UNLIKELY(sanitizer)) {
    (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, number(pointer));
  }
  const History::Call call(state_.history, History::When::ALL);
  mmgp_receipt receipt;
  const mmgp_result result = mmgp_free(state_.core, number(pointer), &receipt);
  if (C10_UNLIKELY(result == MMGP_INVALID_ARGUMENT) && state_.earlier.is_in_use())
    return state_.earlier.get().raw_delete(pointer);
  check(result);
  // If emptying the plain pool fails, the block just stays cached.
  if (C10_UNLIKELY(receipt.plain) && !caching_) mmgp_empty_plain(state_.core);
  if (receipt.size > 0) tell_profiler(pointer, -static_cast<std::int64_t>(receipt.size), receipt);
}

void Blocks::record_stream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) {
  const mmgp_result result = mmgp_record_stream(state_.core, number(pointer.get()), describe(stream));
  const bool has_our_deleter = pointer.get_deleter() == &delete_block;
  if (result == MMGP_INVALID_ARGUMENT && state_.earlier.is_in_use())
    return state_.earlier.record_stream(pointer, stream, has_our_deleter);
  // Sharing and DLPack give our blocks other deleters. Memory that is not ours is its owner's to keep alive.
  if (result != MMGP_INVALID_ARGUMENT || has_our_deleter) check(result);
}

// A block in mapped pages is its own base allocation. Only a block in a segment reports the whole segment.
void* Blocks::base_of(void* pointer, std::size_t* size) const {
  if (state_.is_earlier(pointer)) return state_.earlier.get().getBaseAllocation(pointer, size);
  mmgp_piece block;
  check(mmgp_find_block(state_.core, number(pointer), &block));
  const bool in_segment = block.container == MMGP_IN_SEGMENT;
  if (size) *size = in_segment ? block.whole_size : block.size;
  return in_segment ? pointer_to(block.whole_address) : pointer;
}

void Blocks::adopt(c10::DataPtr& pointer) const {
  if (state_.earlier.is_native())
    static_cast<void>(pointer.compare_exchange_deleter(state_.earlier.get().raw_deleter(), &delete_block));
}

void Blocks::add_oom_observer(torch_api::OutOfMemoryObserver observer) {
  if (state_.earlier.is_native()) state_.earlier.get().attachOutOfMemoryObserver(observer);
  const Lock lock(observers_mutex_);
  observers_.push_back(std::move(observer));
}

void Blocks::report_shortage(mmgp_stream stream, std::size_t size) {
  const auto device = static_cast<DeviceIndex>(stream.device);
  const std::string text = mmgp_last_error();
  Lock lock(observers_mutex_);
  const auto observers = observers_;
  lock.unlock();
  mmgp_counters counters{};
  mmgp_memory memory{};
  const bool is_watched = !observers.empty() || state_.history.is_listening() || c10::memoryProfilingEnabled();
  if (is_watched && mmgp_get_counters(state_.core, device, &counters) == MMGP_OK &&
      mmgp_get_memory(state_.core, device, &memory) == MMGP_OK) {
    state_.history.note(torch_api::TraceEntry::OOM, memory.room, size, stream, {});
    c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(size), counters.allocated_bytes.all.current,
                                     counters.reserved_bytes.all.current, c10::Device(c10::kCUDA, device));
    for (const auto& observer : observers) observer(device, size, std::min(memory.limit, memory.total), memory.room);
  }
  C10_THROW_ERROR(OutOfMemoryError, text);
}

}  // namespace mmgp::binding
