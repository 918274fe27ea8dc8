#include "components/vmm_alloc/api/boundary.h"
#include "components/vmm_alloc/driver/cuda_driver.h"

using namespace mmgp;
using namespace mmgp::api;

namespace {

using api::from_c;
using api::to_c;

mmgp_result if_used(mmgp_allocator* allocator, int index, void (Reports::*action)()) {
  return with_core(allocator, [&](Allocator& core) {
    core.refresh();
    if (Device* device = core.device_if_used(index)) device->call(action);
  });
}

sim::Gpu& simulated_gpu(mmgp_allocator* allocator) {
  if (!allocator || !allocator->simulated) throw std::invalid_argument("this allocator is not a simulated one");
  return *allocator->simulated;
}

Policy from_c(const mmgp_policy* policy) {
  return policy ? Policy{policy->large_request, policy->largest_page} : Policy{};
}

mmgp_split_stat to_c(const SplitStat& stat) { return {to_c(stat.all), to_c(stat.small), to_c(stat.large)}; }

mmgp_counters to_c(const Counters& from) {
  mmgp_counters to{};
  to.blocks = to_c(from.blocks);
  to.allocated_bytes = to_c(from.allocated_bytes);
  to.active_blocks = to_c(from.active_blocks);
  to.active_bytes = to_c(from.active_bytes);
  to.requested_bytes = to_c(from.requested_bytes);
  to.segments = to_c(from.segments);
  to.reserved_bytes = to_c(from.reserved_bytes);
  to.stranded_runs = to_c(from.stranded_runs);
  to.stranded_bytes = to_c(from.stranded_bytes);
  to.recoveries = from.events.recoveries;
  to.failures = from.events.failures;
  to.synchronizations = from.events.synchronizations;
  to.pages_created = from.events.pages_created;
  to.pages_released = from.events.pages_released;
  to.peak_since_mark = from.peak_since_mark;
  to.small_cached = from.small_cached;
  to.free_runs = from.free_runs;
  to.views = from.views;
  to.retired_views = from.retired_views;
  to.mappings = from.mappings;
  to.mappings_made = from.mappings_made;
  to.driver_calls = from.driver_calls;
  to.pools = from.pools;
  to.spilled = to_c(from.spilled);
  to.spill_reserved = to_c(from.spill_reserved);
  to.driver_spilled = from.driver_spilled;
  to.asleep = from.asleep;
  return to;
}

}  // namespace

int32_t mmgp_vmm_abi() { return MMGP_VMM_ABI; }

const char* mmgp_vmm_version() { return MMGP_VMM_VERSION; }

const char* mmgp_last_error() { return last_error.data(); }

void mmgp_fail_callback(const char* text) {
  fail(MMGP_FAILED, text);
  this_thread.callback_failed = true;
}

mmgp_result mmgp_open(const mmgp_policy* policy, mmgp_allocator** allocator) {
  return guarded([&] {
    // All allocators of the process share one budget of pinned RAM.
    static const auto ram = std::make_shared<PinnedBudget>();
    *allocator = new mmgp_allocator(load_cuda_driver(), from_c(policy), ram);
  });
}

mmgp_result mmgp_open_simulated(const mmgp_policy* policy, uint64_t vram, mmgp_allocator** allocator) {
  sim::Options options;
  options.vram = vram;
  return guarded([&] {
    *allocator =
        new mmgp_allocator(std::make_unique<sim::Gpu>(options), from_c(policy), std::make_shared<PinnedBudget>());
  });
}

void mmgp_close(mmgp_allocator* allocator) {
  if (!allocator || allocator->orphaned()) return;
  if (paging_allocator == allocator) paging_allocator = nullptr;
  delete allocator;
}

mmgp_result mmgp_allocate(mmgp_allocator* allocator, uint64_t size, mmgp_stream stream, mmgp_receipt* receipt) {
  return with_core(allocator, [&](Allocator& core) {
    const AllocOptions options{this_thread.plain_depth > 0, this_thread.region};
    paging::Pager& pager = allocator->pager;
    *receipt = to_c(pager.is_off() ? core.allocate(size, from_c(stream), options)
                                   : pager.allocate(this_caller(allocator), size, from_c(stream), options));
  });
}

mmgp_result mmgp_allocate_plain(mmgp_allocator* allocator, uint64_t size, mmgp_stream stream, mmgp_receipt* receipt) {
  return with_core(allocator, [&](Allocator& core) { *receipt = to_c(core.allocate(size, from_c(stream), {true})); });
}

mmgp_result mmgp_empty_plain(mmgp_allocator* allocator) {
  if (allocator && allocator->winding_down()) return MMGP_OK;
  return with_core(allocator, [](Allocator& core) { core.empty_cache(kPlainPool); });
}

mmgp_result mmgp_enter_plain(mmgp_allocator* allocator) {
  return with_core(allocator, [](Allocator&) { ++this_thread.plain_depth; });
}

mmgp_result mmgp_leave_plain(mmgp_allocator* allocator) {
  return with_core(allocator, [](Allocator&) { this_thread.plain_depth = std::max(this_thread.plain_depth - 1, 0); });
}

mmgp_result mmgp_free(mmgp_allocator* allocator, uint64_t address, mmgp_receipt* receipt) {
  *receipt = {};
  if (allocator && allocator->orphaned()) return MMGP_OK;
  return with_core(allocator, [&](Allocator& core) { *receipt = to_c(core.free(Address{address})); });
}

mmgp_result mmgp_record_stream(mmgp_allocator* allocator, uint64_t address, mmgp_stream stream) {
  return with_core(allocator, [&](Allocator& core) { core.record_stream(Address{address}, from_c(stream)); });
}

mmgp_result mmgp_empty_cache(mmgp_allocator* allocator) {
  return with_core(allocator, [&](Allocator& core) {
    allocator->pager.release_ram(false);
    core.empty_cache();
    allocator->pinned.collect();
  });
}

mmgp_result mmgp_set_limit(mmgp_allocator* allocator, uint64_t bytes, double share) {
  return with_core(allocator, [&](Allocator& core) { core.set_limit(bytes, share); });
}

mmgp_result mmgp_set_headroom(mmgp_allocator* allocator, uint64_t bytes) {
  return with_core(allocator, [&](Allocator& core) { core.set_headroom(std::min(bytes, kLargestRequest)); });
}

mmgp_result mmgp_set_fraction(mmgp_allocator* allocator, int32_t device, double fraction) {
  return with_core(allocator, [&](Allocator& core) { core.set_fraction(device, fraction); });
}

mmgp_result mmgp_get_fraction(mmgp_allocator* allocator, int32_t device, double* fraction) {
  return with_core(allocator, [&](Allocator& core) { *fraction = core.fraction(device); });
}

mmgp_result mmgp_set_pressure_callback(mmgp_allocator* allocator, mmgp_pressure_callback callback) {
  return with_core(allocator, [&](Allocator& core) { core.set_pressure_callback(checked_callback(callback)); });
}

mmgp_result mmgp_set_collector(mmgp_allocator* allocator, mmgp_pressure_callback collector) {
  return with_core(allocator, [&](Allocator& core) { core.set_free_memory_callbacks(checked_callback(collector)); });
}

mmgp_result mmgp_add_reclaim_hook(mmgp_allocator* allocator, mmgp_pressure_callback hook) {
  return with_core(allocator, [&](Allocator& core) {
    core.add_reclaim_hook(reinterpret_cast<std::uintptr_t>(hook), checked_callback(hook));
  });
}

mmgp_result mmgp_remove_reclaim_hook(mmgp_allocator* allocator, mmgp_pressure_callback hook) {
  return with_core(allocator,
                   [&](Allocator& core) { core.remove_reclaim_hook(reinterpret_cast<std::uintptr_t>(hook)); });
}

mmgp_result mmgp_make_way(mmgp_allocator* allocator, int32_t device, uint64_t size, int32_t* is_allowed) {
  return with_core(
      allocator, [&](Allocator& core) { *is_allowed = core.device(device).call(&Reclaimer::make_way, size) ? 1 : 0; });
}

mmgp_result mmgp_expect_hidden_captures(mmgp_allocator* allocator) {
  return with_core(allocator, [&](Allocator& core) { core.expect_hidden_captures(); });
}

mmgp_result mmgp_set_inherited(mmgp_allocator* allocator, int32_t device, const mmgp_inherited* inherited) {
  return with_core(allocator, [&](Allocator& core) {
    if (inherited->reserved + inherited->peak_reserved == 0 && !core.device_if_used(device)) return;
    core.device(device).call(
        &DeviceState::set_inherited,
        Inherited{inherited->blocks, inherited->allocated, inherited->requested, inherited->segments,
                  inherited->reserved, inherited->peak_allocated, inherited->peak_reserved});
  });
}

mmgp_result mmgp_set_refresher(mmgp_allocator* allocator, int32_t (*refresh)()) {
  return with_core(allocator, [&](Allocator& core) { core.set_refresher(checked_callback(refresh)); });
}

mmgp_result mmgp_get_counters(mmgp_allocator* allocator, int32_t device, mmgp_counters* counters) {
  return with_core(allocator, [&](Allocator& core) {
    core.refresh();
    Device* used = core.device_if_used(device);
    *counters = used ? to_c(used->call(&Reports::counters)) : mmgp_counters{};
  });
}

mmgp_result mmgp_reset_peaks(mmgp_allocator* allocator, int32_t device) {
  with_core(allocator, [&](Allocator&) { allocator->pager.reset_peak(device); });
  return if_used(allocator, device, &Reports::reset_peaks);
}

mmgp_result mmgp_reset_totals(mmgp_allocator* allocator, int32_t device) {
  return if_used(allocator, device, &Reports::reset_totals);
}

mmgp_result mmgp_reset_mark(mmgp_allocator* allocator, int32_t device) {
  return if_used(allocator, device, &Reports::reset_mark);
}

mmgp_result mmgp_get_memory(mmgp_allocator* allocator, int32_t device, mmgp_memory* memory) {
  return with_core(allocator, [&](Allocator& core) {
    core.refresh();
    const Reports::Memory now = core.device(device).call(&Reports::memory);
    *memory = {now.room, now.total, now.limit};
  });
}

mmgp_result mmgp_largest_block(mmgp_allocator* allocator, mmgp_stream stream, uint64_t* size) {
  return with_core(allocator, [&](Allocator& core) {
    *size = core.device(stream.device).call(&Reports::largest_block, from_c(stream));
    // cuDNN's search takes all that it is offered, and each byte of that has to cross the bus twice.
    *size = std::max(*size, allocator->pager.evictable(stream.device) / 4);
  });
}

mmgp_result mmgp_is_capturing(mmgp_allocator* allocator, mmgp_stream stream, int32_t* answer) {
  return with_core(allocator, [&](Allocator& core) {
    *answer = is_capturing(core.driver(), stream.device, from_c(stream).handle) ? 1 : 0;
  });
}

mmgp_result mmgp_adopt_thread(mmgp_allocator* allocator, int32_t device) {
  return with_core(allocator, [&](Allocator& core) {
    check(core.driver(), core.driver().adopt_thread(device), "make the device's context current");
  });
}

mmgp_result mmgp_relax_thread(mmgp_allocator* allocator) {
  return with_core(allocator, [](Allocator& core) { core.driver().relax_thread(); });
}

mmgp_result mmgp_enable_peer(mmgp_allocator* allocator, int32_t device, int32_t accessor) {
  return with_core(allocator, [&](Allocator& core) { core.device(device).add_peer(accessor); });
}

int32_t mmgp_copy(mmgp_allocator* allocator, int32_t to_device, uint64_t to, uint64_t from, uint64_t size,
                  mmgp_stream stream) {
  Status status = Status::kUnknown;
  with_core(allocator, [&](Allocator& core) {
    status =
        core.driver().copy(to_device, Address{to}, stream.device, Address{from}, size, StreamHandle{stream.handle});
  });
  return static_cast<int32_t>(status);
}

mmgp_result mmgp_simulated_stream(mmgp_allocator* allocator, mmgp_stream* stream) {
  return guarded([&] { *stream = {static_cast<uint64_t>(simulated_gpu(allocator).create_stream(0)), 0, 1}; });
}

mmgp_result mmgp_simulated_usage(mmgp_allocator* allocator, mmgp_driver_usage* usage) {
  return guarded([&] {
    const sim::Usage now = simulated_gpu(allocator).usage();
    *usage = {now.calls, now.microseconds};
  });
}
