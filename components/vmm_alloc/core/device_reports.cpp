// What a device says about itself.
#include "components/vmm_alloc/core/device.h"
#include "components/vmm_alloc/core/errors.h"

namespace mmgp {

Device::Memory Device::memory() {
  const std::lock_guard lock(mutex_);
  return {room_.left(), resources_.total(), room_.limit(), cached(), counters_.allocated_bytes.all.current};
}

Bytes Device::largest_block(StreamRef stream) {
  const std::lock_guard lock(mutex_);
  const Streams::Named named(streams_, stream);
  Heap& heap = pools_.route(stream.handle).heap;
  const Bytes in_vram = heap.largest_block(heap.arena_of(named.timeline()), room_.left());
  // cuDNN's search takes all that it is offered, and fails if no plan fits. So only a job that spills anyway offers
  // RAM.
  return counters_.spilled.current > 0 ? std::max(in_vram, Policy::kOrdinaryPage) : in_vram;
}

std::optional<Piece> Device::block_at(Address address) {
  const std::lock_guard lock(mutex_);
  const Block* block = blocks_.find(address);
  return block ? std::optional(block->pool->piece_of(*block, Piece::State::kAllocated)) : std::nullopt;
}

std::vector<Piece> Device::pieces() {
  const std::lock_guard lock(mutex_);
  std::vector<Piece> all;
  blocks_.for_each([&](const Block& block) { all.push_back(block.pool->piece_of(block, Piece::State::kAllocated)); });
  for (const Block* block : deferred_.blocks())
    all.push_back(block->pool->piece_of(*block, Piece::State::kAwaitingStreams));
  for (const auto& [address, block] : freed_lenders_) {
    all.emplace_back(block.pool->piece_of(block, Piece::State::kFree)).requested = 0;
  }
  pools_.for_each([&](const Pool& pool) { pool.list_free(all); });
  std::sort(all.begin(), all.end(),
            [](const Piece& one, const Piece& other) { return one.range.begin < other.range.begin; });
  return all;
}

std::size_t Device::count_blocks(PoolId pool) {
  const std::lock_guard lock(mutex_);
  std::size_t count = 0;
  blocks_.for_each([&](const Block& block) { count += block.pool->id == pool ? 1 : 0; });
  return count;
}

Counters Device::counters() {
  const std::lock_guard lock(mutex_);
  update_levels();
  Counters now = counters_;
  now.events = events();
  now.events.recoveries -= events_at_reset_.recoveries;
  now.events.failures -= events_at_reset_.failures;
  now.events.synchronizations -= events_at_reset_.synchronizations;
  now.events.pages_created -= events_at_reset_.pages_created;
  now.events.pages_released -= events_at_reset_.pages_released;
  now.spill_reserved = resources_.spill_pages();
  now.driver_spilled = pools_.private_levels().driver_spilled;
  now.asleep = pools_.private_levels().asleep;
  now.small_cached = pools_.main().heap.slab_totals().free_bytes;
  pools_.for_each([&](const Pool& pool) {
    now.free_runs += pool.heap.free_runs();
    now.views += pool.heap.views().count();
    now.retired_views += pool.heap.views().retired();
    now.pools += is_built_in(pool.id) || is_plain_twin(pool.id) ? 0 : 1;
  });
  now.mappings = resources_.mappings();
  now.mappings_made = resources_.mappings_made();
  now.driver_calls = resources_.driver().calls();
  return now;
}

Shortage Device::note_failure() {
  const std::lock_guard lock(mutex_);
  ++counters_.events.failures;
  Shortage shortage;
  shortage.device = resources_.device();
  shortage.total = resources_.total();
  shortage.free = resources_.driver_free();
  if (room_.limit() != Room::kUnlimited) shortage.limit = room_.limit();
  shortage.live = counters_.active_bytes.all.current;
  shortage.reserved = resources_.reserved();
  shortage.spilled = counters_.spilled.current + pools_.private_levels().driver_spilled;
  shortage.asleep = pools_.private_levels().asleep;
  shortage.stranded = counters_.stranded_bytes.all.current;
  return shortage;
}

void Device::reset_peaks() {
  const std::lock_guard lock(mutex_);
  const auto reset = [](Stat& stat) { stat.peak = stat.current; };
  counters_.for_each_stat(reset);
  reset(resources_.spill_pages());
  pools_.for_each([&](Pool& pool) { reset(pool.reserved); });
}

void Device::reset_totals() {
  const std::lock_guard lock(mutex_);
  const auto reset = [](Stat& stat) { stat.added = stat.removed = 0; };
  counters_.for_each_stat(reset);
  reset(resources_.spill_pages());
  pools_.for_each([&](Pool& pool) { reset(pool.reserved); });
  events_at_reset_ = events();
}

void Device::reset_mark() {
  const std::lock_guard lock(mutex_);
  counters_.peak_since_mark = counters_.allocated_bytes.all.current;
}

void Device::validate() {
  const std::lock_guard lock(mutex_);
  std::map<const Pool*, std::vector<Extent>> extents;
  const std::vector<const Block*> deferred = deferred_.blocks();
  for (const Block* block : deferred) extents[block->pool].push_back(block->extent);
  for (const auto& [address, block] : freed_lenders_) extents[block.pool].push_back(block.extent);
  Bytes allocated = inherited_.allocated;
  const std::size_t count = blocks_.size() + inherited_.blocks;
  blocks_.for_each([&](const Block& block) {
    MMGP_CHECK(blocks_.find(block.address()) == &block && block.size() == round_up(block.requested, kAlignment));
    extents[block.pool].push_back(block.extent);
    allocated += block.size();
  });
  pools_.for_each([&](const Pool& pool) { pool.validate(extents[&pool]); });
  MMGP_CHECK(allocated == counters_.allocated_bytes.all.current && count == counters_.blocks.all.current);
  MMGP_CHECK(count + deferred.size() == counters_.active_blocks.all.current);
}

Counters::Events Device::events() const {
  return {counters_.events.recoveries, counters_.events.failures, streams_.synchronizations(),
          resources_.pages_created(), resources_.pages_released()};
}

}  // namespace mmgp
