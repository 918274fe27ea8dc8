#include "components/vmm_alloc/core/device/reports.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

Reports::Memory Reports::memory() {
  state_.budget.left();
  return memory_as_last_seen();
}

Reports::Memory Reports::memory_as_last_seen() {
  return {state_.budget.left_as_last_seen(), state_.resources.total(), state_.budget.limit(), state_.cached(),
          state_.counters.allocated_bytes.all.current};
}

Bytes Reports::largest_block(StreamRef stream) {
  const ScopedStream named(state_.streams, stream);
  Heap& heap = state_.pools.route(stream.handle).heap;
  const Bytes in_vram = heap.largest_block(heap.arena_of(named.timeline()), state_.budget.left());
  // cuDNN's search takes all that it is offered, and fails if no plan fits. So only a job that spills anyway offers
  // RAM.
  return state_.counters.spilled.current > 0 ? std::max(in_vram, Policy::kOrdinaryPage) : in_vram;
}

std::optional<BlockInfo> Reports::block_at(Address address) {
  const Block* block = state_.blocks.find(address);
  return block ? std::optional(block->pool->info_of(*block, BlockInfo::State::kAllocated)) : std::nullopt;
}

std::vector<BlockInfo> Reports::all_blocks() {
  std::vector<BlockInfo> all;
  state_.blocks.for_each(
      [&](const Block& block) { all.push_back(block.pool->info_of(block, BlockInfo::State::kAllocated)); });
  for (const Block* block : state_.deferred.blocks())
    all.push_back(block->pool->info_of(*block, BlockInfo::State::kAwaitingStreams));
  for (const auto& [address, block] : lending_.freed_lenders()) {
    all.emplace_back(block.pool->info_of(block, BlockInfo::State::kFree)).requested = 0;
  }
  state_.pools.for_each([&](const Pool& pool) { pool.list_free(all); });
  std::sort(all.begin(), all.end(),
            [](const BlockInfo& one, const BlockInfo& other) { return one.range.begin < other.range.begin; });
  return all;
}

std::size_t Reports::count_blocks(PoolId pool) {
  std::size_t count = 0;
  state_.blocks.for_each(
      [&](const Block& block) { count += block.pool->id == pool || block.pool->id == pool.plain_part() ? 1 : 0; });
  return count;
}

Counters Reports::counters() {
  state_.update_stats();
  Counters now = state_.counters;
  now.events = events();
  now.events.recoveries -= events_at_reset_.recoveries;
  now.events.failures -= events_at_reset_.failures;
  now.events.synchronizations -= events_at_reset_.synchronizations;
  now.events.pages_created -= events_at_reset_.pages_created;
  now.events.pages_released -= events_at_reset_.pages_released;
  now.spill_reserved = state_.resources.spill_pages();
  now.driver_spilled = state_.pools.private_stats().driver_spilled;
  now.asleep = state_.pools.private_stats().asleep;
  now.small_cached = state_.pools.main().heap.slab_totals().free_bytes;
  state_.pools.for_each([&](const Pool& pool) {
    now.free_runs += pool.heap.free_runs();
    now.views += pool.heap.views().count();
    now.retired_views += pool.heap.views().retired();
    now.pools += pool.id.kind == PoolKind::kPrivate ? 1 : 0;
  });
  now.mappings = state_.resources.mappings();
  now.mappings_made = state_.resources.mappings_made();
  now.driver_calls = state_.resources.driver().calls();
  return now;
}

Shortage Reports::note_failure() {
  ++state_.counters.events.failures;
  Shortage shortage;
  shortage.device = state_.resources.device();
  shortage.total = state_.resources.total();
  shortage.free = excess(shortage.total, state_.resources.reserved() + state_.budget.elsewhere_as_last_seen());
  if (state_.budget.limit() != VramBudget::kUnlimited) shortage.limit = state_.budget.limit();
  shortage.live = state_.counters.active_bytes.all.current;
  shortage.reserved = state_.resources.reserved();
  shortage.spilled = state_.counters.spilled.current + state_.pools.private_stats().driver_spilled;
  shortage.asleep = state_.pools.private_stats().asleep;
  shortage.stranded = state_.counters.stranded_bytes.all.current;
  return shortage;
}

void Reports::reset_peaks() {
  const auto reset = [](Stat& stat) { stat.peak = stat.current; };
  state_.counters.for_each_stat(reset);
  reset(state_.resources.spill_pages());
  state_.pools.for_each([&](Pool& pool) { reset(pool.reserved); });
}

void Reports::reset_totals() {
  const auto reset = [](Stat& stat) { stat.added = stat.removed = 0; };
  state_.counters.for_each_stat(reset);
  reset(state_.resources.spill_pages());
  state_.pools.for_each([&](Pool& pool) { reset(pool.reserved); });
  events_at_reset_ = events();
}

void Reports::reset_mark() { state_.counters.peak_since_mark = state_.counters.allocated_bytes.all.current; }

void Reports::validate() {
  std::map<const Pool*, std::vector<Extent>> extents;
  const std::vector<const Block*> deferred = state_.deferred.blocks();
  for (const Block* block : deferred) extents[block->pool].push_back(block->extent);
  for (const auto& [address, block] : lending_.freed_lenders()) extents[block.pool].push_back(block.extent);
  Bytes allocated = state_.inherited.allocated + state_.paged_out.allocated;
  const std::size_t count = state_.blocks.size() + state_.inherited.blocks + state_.paged_out.blocks;
  state_.blocks.for_each([&](const Block& block) {
    MMGP_CHECK(state_.blocks.find(block.address()) == &block && block.size() == round_up(block.requested, kAlignment));
    extents[block.pool].push_back(block.extent);
    allocated += block.size();
  });
  state_.pools.for_each([&](const Pool& pool) { pool.validate(extents[&pool]); });
  MMGP_CHECK(allocated == state_.counters.allocated_bytes.all.current && count == state_.counters.blocks.all.current);
  MMGP_CHECK(count + deferred.size() == state_.counters.active_blocks.all.current);
}

Counters::Events Reports::events() const {
  return {state_.counters.events.recoveries, state_.counters.events.failures, state_.streams.synchronizations(),
          state_.resources.pages_created(), state_.resources.pages_released()};
}

}  // namespace mmgp
