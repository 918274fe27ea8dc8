#include "components/vmm_alloc/core/pressure/regions.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

bool Regions::prepare_sleep(PoolId region) {
  Pool* pool = state_.pools.find(region);
  if (pool) require_movable(pool);
  return pool && !pool->heap.pages().asleep();
}

void Regions::require_movable(const Pool* pool) {
  state_.require_idle();
  lending_.repay_loans();
  bool elsewhere = false;
  const auto note = [&](const Block& block) {
    elsewhere = elsewhere || (block.pool == pool && (block.shared || block.loans > 0));
  };
  state_.blocks.for_each(note);
  for (const auto& [address, block] : lending_.freed_lenders()) note(block);
  if (elsewhere) throw std::runtime_error("a tensor in the region is shared with another process, or lent to a graph");
}

Bytes Regions::sleep(PoolId region, bool keep) {
  Pool* pool = state_.pools.find(region);
  if (!pool || (keep && pool->heap.pages().asleep())) return 0;
  require_movable(pool);
  const Bytes before = state_.resources.reserved();
  try {
    pool->heap.sleep(keep);
  } catch (const RamShort&) {
    if (!reclaimer_.release_spare_ram()) throw;
    pool->heap.sleep(keep);
  }
  state_.notify_of_moves(*pool);
  return excess(before, state_.resources.reserved());
}

Bytes Regions::wake(PoolId region) {
  Pool* pool = state_.pools.find(region);
  if (!pool || !pool->heap.pages().asleep()) return 0;
  state_.require_idle();
  pool->heap.release_free_pages();
  const Bytes size = pool->heap.pages().bytes();
  const auto try_to_wake = [&] {
    return size <= state_.budget.left() && unless_short([&] { return pool->heap.wake(), true; });
  };
  if (!try_to_wake()) {
    reclaimer_.release_dead_pools(*pool);
    const VramBudget::ScopedIgnoreHeadroom ignore_headroom(state_.budget);
    if (!try_to_wake()) throw OutOfMemory("", size);
  }
  state_.notify_of_moves(*pool);
  return size;
}

}  // namespace mmgp
