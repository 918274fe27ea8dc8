#include "components/vmm_alloc/core/pressure/reclaimer.h"

#include <exception>

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

// Each step disturbs the application more than the one before.
std::optional<Extent> Reclaimer::allocate_or_recover(Pool& pool, Arena& arena, Bytes size) {
  Heap& heap = pool.heap;
  std::exception_ptr failure;
  bool has_driver_refused = false;
  const auto attempt = [&]() -> std::optional<Extent> {
    failure = nullptr;
    try {
      return heap.allocate(arena, size);
    } catch (const DriverError& error) {
      has_driver_refused = true;
      if (error.status != Status::kOutOfMemory) failure = std::current_exception();
      return std::nullopt;
    }
  };
  if (const auto extent = attempt()) return extent;
  if (has_driver_refused || state_.resources.owes_cleanups()) {
    state_.resources.retry_cleanups();
    if (const auto extent = attempt()) return extent;
    state_.budget.left();
  }

  // cuDNN asks for workspaces that cannot fit, as a matter of course. Those cost no wait. A job that spills is short
  // all the time, and waits only for a gain.
  if (failure || (state_.spill == Spill::kOff ? size <= state_.cached() + state_.budget.left_as_last_seen()
                                              : wait_could_help(pool, arena))) {
    ++state_.counters.events.recoveries;
    // It would not do to make this stream wait on the GPU: the new tensor may first be written by another one.
    if (pool.is_main() && heap.arenas().size() > 1) state_.timeline.catch_up();
    if (pool.is_main() && heap.gather(arena)) {
      if (const auto extent = attempt()) return extent;
    }
    if ((failure || state_.spill == Spill::kOff || wait_could_help(pool, arena)) && state_.synchronize()) {
      lending_.repay_loans();
      if (!heap.keeps_views()) {
        heap.drop_idle_views();
        heap.gather(arena);
      }
      release_dead_pools(pool);
      if (const auto extent = attempt()) return extent;
    }
  }
  if (failure) std::rethrow_exception(failure);
  state_.resources.finish_cleanups();
  return std::nullopt;
}

bool Reclaimer::wait_could_help(const Pool& pool, const Arena& arena) {
  const Arenas& arenas = pool.heap.arenas();
  const auto has_some = [&](const auto& other) {
    return other.get() != &arena && other->free.total() + other->free_in_ram.total() > 0;
  };
  bool could = !state_.deferred.empty() || pool.heap.slab_totals().spares > 0 ||
               (!pool.heap.keeps_views() && std::any_of(arenas.begin(), arenas.end(), has_some));
  state_.pools.for_each([&](const Pool& other) {
    could = could || other.heap.loans().can_repay(other.is_dead()) ||
            (&other != &pool && (other.is_dead() || other.heap.has_extra_pages()) && other.has_spare_vram());
  });
  return could;
}

// A graph may replay over its pool's free bytes at any time, so such a pool is never used.
Block* Reclaimer::fall_back_to_pool(Timeline& timeline, Bytes requested) {
  Block* found = nullptr;
  state_.pools.for_each([&](Pool& pool) {
    if (found || !pool.is_fallback || pool.heap.keeps_views()) return;
    Arena& arena = pool.heap.arena_of(timeline);
    const Bytes size = round_up(requested, kAlignment);
    std::optional<Extent> extent;
    if (!pool.segments) {
      extent = unless_short([&] { return pool.heap.allocate(arena, size); });
    } else if (const auto range = pool.segments->take(arena, size)) {
      extent = Extent{{*range}};
    }
    if (extent) found = &state_.add_block(pool, arena, *extent, requested);
  });
  return found;
}

bool Reclaimer::ask_neighbours(Bytes size, bool could_spill) {
  return !state_.streams.may_be_capturing() && neighbours_.ask_for(size, could_spill && state_.spill != Spill::kOff);
}

bool Reclaimer::make_way(Bytes size) {
  const Bytes own_cache = excess(state_.cached(), excess(state_.inherited.reserved, state_.inherited.allocated));
  if (state_.budget.left() < (size > 0 ? size + Policy::kOrdinaryPage : own_cache)) release_cache(kMainPool);
  return size <= state_.budget.left_by_limit();
}

// The main pool has no user, and so counts as dead: its free pages may always go.
void Reclaimer::release_cache(std::optional<PoolId> only) {
  const auto chosen = [&](const Pool& pool) {
    return pool.is_dead() && (!only || pool.id == *only || pool.id == only->plain_part());
  };
  bool worth_a_wait = state_.imports.has_retired();
  state_.pools.for_each([&](const Pool& pool) {
    worth_a_wait = worth_a_wait || pool.heap.loans().can_repay(pool.is_dead()) ||
                   (chosen(pool) && (pool.has_cache() || (pool.references > 0 && !state_.deferred.empty())));
  });
  state_.pools.discount_abandoned_captures();
  state_.resources.retry_cleanups();
  if (worth_a_wait && state_.synchronize()) {
    lending_.repay_loans();
    state_.pools.for_each([&](Pool& pool) {
      if (chosen(pool)) release_idle(pool);
    });
  }
  state_.pools.sweep();
  state_.resources.home_space().release_unused();
  state_.resources.view_space().release_unused();
  state_.update_stats();
}

void Reclaimer::shrink_to_limit() {
  if (state_.budget.over_limit()) release_cache();
}

void Reclaimer::release_cache_if_crowded() {
  const Bytes free = state_.resources.driver_free();
  if (free < Policy::least_room_for_others(state_.resources.reserved() + free)) release_cache(kMainPool);
}

bool Reclaimer::release_spare_ram() {
  bool any = false;
  state_.pools.for_each([&](const Pool& pool) { any = any || (pool.is_dead() && pool.has_spare_ram()); });
  if (!any || !state_.synchronize()) return false;
  lending_.repay_loans();
  state_.pools.for_each([&](Pool& pool) {
    if (!pool.is_dead() || !pool.has_spare_ram()) return;
    release_idle(pool);
    pool.heap.drop_host_backups();
  });
  state_.update_stats();
  return true;
}

void Reclaimer::release_dead_pools(const Pool& except) {
  state_.pools.for_each([&](Pool& pool) {
    const bool may_shrink = pool.is_dead() || (pool.warmups == 0 && pool.heap.has_extra_pages());
    if (&pool != &except && may_shrink && !pool.spills_whole()) release_idle(pool, false);
  });
  state_.update_stats();
}

void Reclaimer::release_idle(Pool& pool, bool in_ram_too) {
  if (!pool.segments) return pool.heap.release_free_pages(in_ram_too);
  const auto source = pool.segments->source();
  for (const Range range : pool.segments->remove_unused()) {
    if (state_.observer && !pool.spills_whole())
      state_.observer({Change::Kind::kSegmentRemoved, range.begin, range.size(), {state_.resources.device()}, pool.id});
    if (source) {
      user_segments_.emplace_back(source, range.begin);
      state_.resources.note_released(range.size());
    } else {
      state_.free_segment(pool, range);
    }
  }
}

}  // namespace mmgp
