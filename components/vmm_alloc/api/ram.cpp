// The C ABI's functions for what lies in RAM: spill, sleeping regions and pinned memory.
#include "components/vmm_alloc/api/boundary.h"

using namespace mmgp;
using namespace mmgp::api;

static_assert(MMGP_SPILL_AHEAD == static_cast<int>(Spill::kAhead));
static_assert(MMGP_NOTICE_FIRST_REQUEST == static_cast<int>(Notice::kFirstRequest));

mmgp_result mmgp_set_spill(mmgp_allocator* allocator, mmgp_spill spill) {
  return with_core(allocator, [&](Allocator& core) {
    if (spill < MMGP_SPILL_OFF || spill > MMGP_SPILL_AHEAD)
      throw std::invalid_argument("there is no such way to spill");
    core.set_spill(static_cast<Spill>(spill));
  });
}

mmgp_result mmgp_unspill(mmgp_allocator* allocator, int32_t device, uint64_t* moved) {
  return with_core(allocator, [&](Allocator& core) {
    Device* used = core.device_if_used(device);
    *moved = used ? used->call(&Spiller::unspill) : 0;
    *moved += allocator->pager.bring_back(device);
  });
}

mmgp_result mmgp_set_waiver(mmgp_allocator* allocator, int32_t (*waives)()) {
  return with_core(allocator, [&](Allocator& core) { core.set_spill_veto(checked_callback(waives)); });
}

mmgp_result mmgp_set_listener(mmgp_allocator* allocator, mmgp_listener listener) {
  const auto tell = [listener](Notice notice, int device, Bytes size) {
    listener(static_cast<mmgp_notice>(notice), device, size);
  };
  return with_core(allocator,
                   [&](Allocator& core) { core.set_listener(listener ? Allocator::Listener(tell) : nullptr); });
}

mmgp_result mmgp_explain_failure(const char* text) {
  return guarded([&] { Allocator::explain_failure(text); });
}

mmgp_result mmgp_set_region(mmgp_allocator* allocator, uint64_t region, uint64_t* before) {
  return with_core(allocator, [&](Allocator&) { *before = std::exchange(this_thread.region, region); });
}

mmgp_result mmgp_sleep(mmgp_allocator* allocator, uint64_t region, int32_t keep, uint64_t* freed) {
  return with_core(allocator, [&](Allocator& core) {
    *freed = with_pagers_ram(allocator, [&] { return core.sleep(PoolId::of_region(region), keep != 0); });
  });
}

mmgp_result mmgp_wake(mmgp_allocator* allocator, uint64_t region, uint64_t* taken) {
  return with_core(allocator, [&](Allocator& core) { *taken = core.wake(PoolId::of_region(region)); });
}

mmgp_result mmgp_pin(mmgp_allocator* allocator, int32_t device, const char* owner, uint64_t size, mmgp_pinned* pinned) {
  return with_core(allocator, [&](Allocator&) {
    const PinnedBlock& block = *with_pagers_ram(allocator, [&] { return &allocator->pinned.pin(device, owner, size); });
    *pinned = {raw(block.on_host()), raw(block.on_device())};
  });
}

mmgp_result mmgp_unpin(mmgp_allocator* allocator, uint64_t on_host, int32_t may_wait) {
  if (allocator && allocator->winding_down()) return MMGP_OK;
  return with_core(allocator, [&](Allocator&) { allocator->pinned.unpin(Address{on_host}, may_wait != 0); });
}

mmgp_result mmgp_collect_pinned(mmgp_allocator* allocator) {
  return with_core(allocator, [&](Allocator&) { allocator->pinned.collect(); });
}

mmgp_result mmgp_set_ram_cap(mmgp_allocator* allocator, uint64_t cap) {
  return with_core(allocator, [&](Allocator& core) { core.ram().set_cap(cap); });
}

mmgp_result mmgp_set_ram_relief(mmgp_allocator* allocator, uint64_t (*relief)()) {
  return with_core(allocator, [&](Allocator& core) { core.ram().set_reclaim_hook(relief); });
}

mmgp_result mmgp_get_ram_total(mmgp_allocator* allocator, uint64_t* total) {
  return with_core(allocator, [&](Allocator& core) { *total = os::total_ram(core.driver().ram_levels()); });
}

mmgp_result mmgp_list_owners(mmgp_allocator* allocator, void (*visit)(const char*, uint64_t, uint64_t)) {
  return with_core(allocator, [&](Allocator& core) {
    for (const auto& [owner, holding] : core.ram().by_owner()) visit(owner.c_str(), holding.blocks, holding.bytes);
  });
}
