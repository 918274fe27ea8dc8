// Regions: pools that can give up their VRAM and get it back.
#include "components/vmm_alloc/core/device.h"
#include "components/vmm_alloc/core/errors.h"

namespace mmgp {

bool Device::prepare_sleep(PoolId region) {
  const std::lock_guard lock(mutex_);
  Pool* pool = pools_.find(region);
  if (pool) prepare_sleep(pool);
  return pool && !pool->heap.pages().asleep();
}

void Device::prepare_sleep(const Pool* pool) {
  wait_for_a_move();
  repay_loans();
  bool elsewhere = false;
  const auto note = [&](const Block& block) {
    elsewhere = elsewhere || (block.pool == pool && (block.shared || block.loans > 0));
  };
  blocks_.for_each(note);
  for (const auto& [address, block] : freed_lenders_) note(block);
  if (elsewhere) throw std::runtime_error("a tensor in the region is shared with another process, or lent to a graph");
}

Bytes Device::sleep(PoolId region, bool keep) {
  const std::lock_guard lock(mutex_);
  Pool* pool = pools_.find(region);
  if (!pool || (keep && pool->heap.pages().asleep())) return 0;
  prepare_sleep(pool);
  const Bytes before = resources_.reserved();
  try {
    pool->heap.sleep(keep);
  } catch (const RamShort&) {
    if (!drop_spare_ram()) throw;
    pool->heap.sleep(keep);
  }
  update_levels();
  return excess(before, resources_.reserved());
}

Bytes Device::wake(PoolId region) {
  const std::lock_guard lock(mutex_);
  Pool* pool = pools_.find(region);
  if (!pool || !pool->heap.pages().asleep()) return 0;
  wait_for_a_move();
  pool->heap.release_free_pages();
  const Bytes size = pool->heap.pages().bytes();
  const auto try_to_wake = [&] {
    return size <= room_.left() && unless_short([&] { return pool->heap.wake(), true; });
  };
  if (!try_to_wake()) {
    release_dead_pools(*pool);
    const Room::Headless headless(room_);
    if (!try_to_wake()) {
      update_levels();
      throw OutOfMemory("", size);
    }
  }
  update_levels();
  return size;
}

void Device::wait_for_a_move() {
  pools_.discount_abandoned_captures();
  if (!synchronize()) throw std::runtime_error("memory cannot move while a CUDA graph is being captured");
}

}  // namespace mmgp
