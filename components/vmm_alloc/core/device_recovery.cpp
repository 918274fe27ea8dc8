// How a device finds VRAM when it is short, and gives back what it can spare.
#include <exception>

#include "components/vmm_alloc/core/device.h"
#include "components/vmm_alloc/core/errors.h"

namespace mmgp {

// The order of recovery. Each step disturbs the application more than the one before.
std::optional<Extent> Device::obtain(Pool& pool, Arena& arena, Bytes size) {
  Heap& heap = pool.heap;
  std::exception_ptr failure;
  const auto attempt = [&]() -> std::optional<Extent> {
    failure = nullptr;
    try {
      return heap.allocate(arena, size);
    } catch (const DriverError& error) {
      if (error.status != Status::kOutOfMemory) failure = std::current_exception();
      return std::nullopt;
    }
  };
  if (const auto extent = attempt()) return extent;
  resources_.retry_cleanups();
  if (const auto extent = attempt()) return extent;

  // cuDNN asks for workspaces that cannot fit, as a matter of course. Those cost no wait. A job that spills is short
  // all the time, and waits only for a gain.
  if (failure || (spill_ == Spill::kOff ? size <= cached() + room_.left() : wait_could_help(pool, arena))) {
    ++counters_.events.recoveries;
    // It would not do to make this stream wait on the GPU: the new tensor may first be written by another one.
    if (pool.id == kMainPool && heap.arenas().size() > 1) timeline_.catch_up();
    if (pool.id == kMainPool && heap.gather(arena)) {
      if (const auto extent = attempt()) return extent;
    }
    if ((failure || spill_ == Spill::kOff || wait_could_help(pool, arena)) && synchronize()) {
      repay_loans();
      if (!heap.keeps_views()) {
        heap.drop_idle_views();
        heap.gather(arena);
      }
      release_dead_pools(pool);
      if (const auto extent = attempt()) return extent;
    }
  }
  if (failure) std::rethrow_exception(failure);
  resources_.finish_cleanups();
  return std::nullopt;
}

bool Device::wait_could_help(const Pool& pool, const Arena& arena) {
  const Arenas& arenas = pool.heap.arenas();
  const auto has_some = [&](const auto& other) {
    return other.get() != &arena && other->free.total() + other->free_in_ram.total() > 0;
  };
  bool could = !deferred_.empty() || pool.heap.slab_totals().spares > 0 ||
               (!pool.heap.keeps_views() && std::any_of(arenas.begin(), arenas.end(), has_some));
  pools_.for_each([&](const Pool& other) {
    could = could || other.heap.can_repay(other.is_dead()) ||
            (&other != &pool && other.is_dead() && other.has_spare_vram());
  });
  return could;
}

// A graph may replay over its pool's free bytes at any time, so such a pool never lends.
std::optional<Receipt> Device::borrow(Timeline& timeline, Bytes requested) {
  std::optional<Receipt> found;
  pools_.for_each([&](Pool& pool) {
    if (found || !pool.lends || pool.heap.keeps_views()) return;
    Arena& arena = pool.heap.arena_of(timeline);
    const Bytes size = round_up(requested, kAlignment);
    std::optional<Extent> extent;
    if (!pool.segments) {
      extent = unless_short([&] { return pool.heap.allocate(arena, size); });
    } else if (const auto range = pool.segments->take(arena, size)) {
      extent = Extent{{*range}};
    }
    if (extent) found = admit(pool, arena, *extent, requested);
  });
  return found;
}

// The main pool has no user, and so counts as dead: its free pages may always go.
void Device::release_cache(std::optional<PoolId> only) {
  const auto chosen = [&](const Pool& pool) {
    return pool.is_dead() && (!only || pool.id == *only || pool.id == plain_twin(*only));
  };
  bool worth_a_wait = imports_.has_retired();
  pools_.for_each([&](const Pool& pool) {
    worth_a_wait = worth_a_wait || pool.heap.can_repay(pool.is_dead()) ||
                   (chosen(pool) && (pool.has_cache() || (pool.holds > 0 && !deferred_.empty())));
  });
  pools_.discount_abandoned_captures();
  resources_.retry_cleanups();
  if (worth_a_wait && synchronize()) {
    repay_loans();
    pools_.for_each([&](Pool& pool) {
      if (chosen(pool)) release_idle(pool);
    });
  }
  pools_.sweep();
  resources_.home_space().release_unused();
  resources_.view_space().release_unused();
  update_levels();
}

// The device is idle, for this and the next. Pages in RAM stay, because they are slow to create.
void Device::release_dead_pools(const Pool& except) {
  pools_.for_each([&](Pool& pool) {
    if (&pool != &except && pool.is_dead() && !pool.spills_whole()) release_idle(pool, false);
  });
  update_levels();
}

void Device::release_idle(Pool& pool, bool in_ram_too) {
  if (!pool.segments) return pool.heap.release_free_pages(in_ram_too);
  const auto source = pool.segments->source();
  for (const Range range : pool.segments->remove_unused()) {
    if (pool.spills_whole()) {
      free_whole_spill(pool, range);
      continue;
    }
    if (observer_)
      observer_({Change::Kind::kSegmentRemoved, range.begin, range.size(), {resources_.device()}, pool.id});
    if (source) {
      returns_.emplace_back(source, range.begin);
      resources_.note_released(range.size());
    } else {
      resources_.free_plain(range);
    }
  }
}

}  // namespace mmgp
