#include "components/vmm_alloc/core/pool/device_state.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

DeviceState::DeviceState(Driver& driver, int index, const Policy& chosen, Captures& all_captures, PinnedBudget& ram)
    : policy(chosen),
      resources(driver, index, ram),
      captures(all_captures),
      streams(driver, index, captures),
      pools(resources, budget, timeline, policy, observer, captures.on(index)),
      deferred([this](const Block& block) { release(block); }) {}

DeviceState::~DeviceState() {
  resources.driver().synchronize(resources.device());
  pools.for_each([&](Pool& pool) {
    if (!pool.segments) return;
    const auto source = pool.segments->source();
    pool.segments->for_each([&](const Segments::Segment& segment) {
      source ? source->free(segment.range.begin) : free_segment(pool, segment.range);
    });
  });
}

Block& DeviceState::add_block(Pool& pool, Arena& arena, const Extent& extent, Bytes requested) {
  Block& block = blocks.add(extent, pool, arena, requested);
  ++pool.references;
  const bool small = extent.small();
  counters.blocks.add(small, 1);
  counters.allocated_bytes.add(small, block.size());
  counters.active_blocks.add(small, 1);
  counters.active_bytes.add(small, block.size());
  counters.requested_bytes.add(small, requested);
  counters.peak_since_mark = std::max(counters.peak_since_mark, counters.allocated_bytes.all.current);
  update_stats(&pool);
  notify(Change::Kind::kAllocated, block);
  return block;
}

Block& DeviceState::find(Address address) {
  Block* block = blocks.find(address);
  if (!block) throw std::invalid_argument("no live allocation starts at this address");
  return *block;
}

void DeviceState::note_released(const Block& block) {
  const bool small = block.extent.small();
  counters.active_blocks.remove(small, 1);
  counters.active_bytes.remove(small, block.size());
  counters.requested_bytes.remove(small, block.requested);
  update_stats(block.pool);
  notify(Change::Kind::kFreeCompleted, block);
}

void DeviceState::free_segment(const Pool& pool, Range range) {
  if (pool.spills_whole()) resources.note_spill_returned(range.size());
  if (pool.id.kind != PoolKind::kRamSpill) resources.free_plain(range, !pool.spills_whole());
}

void DeviceState::retain_pool(PoolId id, std::shared_ptr<SegmentSource> source) {
  const Pool* pool = pools.find(id);
  if (pool && has_leftovers(*pool)) synchronize();
  pools.retain(id, std::move(source));
}

bool DeviceState::synchronize() {
  if (!streams.synchronize()) return false;
  deferred.collect();
  timeline.all_passed();
  imports.drop_retired();
  return true;
}

bool DeviceState::wait_until_idle() {
  pools.discount_abandoned_captures();
  return synchronize();
}

void DeviceState::require_idle() {
  if (!wait_until_idle()) throw std::runtime_error("memory cannot move while a CUDA graph is being captured");
}

void DeviceState::set_inherited(const Inherited& now) {
  const Inherited before = std::exchange(inherited, now);
  counters.blocks.resize_part(before.blocks, now.blocks);
  counters.active_blocks.resize_part(before.blocks, now.blocks);
  counters.allocated_bytes.resize_part(before.allocated, now.allocated);
  counters.active_bytes.resize_part(before.allocated, now.allocated);
  counters.requested_bytes.resize_part(before.requested, now.requested);
  resources.note_inherited(before.reserved, now.reserved);
  update_stats(&pools.main());
  Stat& allocated = counters.allocated_bytes.all;
  allocated.peak = std::max(allocated.peak, now.peak_allocated);
  counters.reserved_bytes.all.peak = std::max(counters.reserved_bytes.all.peak, now.peak_reserved);
  counters.peak_since_mark = std::max(counters.peak_since_mark, allocated.current);
  notify_of_inherited();
}

void DeviceState::set_observer(Observer fresh) {
  observer = std::move(fresh);
  if (inherited.reserved > 0) notify_of_inherited();
}

void DeviceState::update_stats(Pool* changed) {
  if (!changed) {
    pools.for_each([&](Pool& pool) { pools.recount(pool); });
  } else if (changed != &pools.main()) {
    pools.recount(*changed);
  }
  const Heap& heap = pools.main().heap;
  const Heap::SlabTotals& slabs = heap.slab_totals();
  const Pages& pages = heap.pages();
  const PoolStats& others = pools.private_stats();
  counters.spilled.set(heap.spilled() + others.spilled + paged_out.allocated);
  counters.segments.set(slabs.slabs, pages.count() + others.containers + inherited.segments);
  counters.reserved_bytes.set(slabs.slabs * kSlabSize, resources.reserved() - slabs.slabs * kSlabSize);
  counters.stranded_runs.set(slabs.free_runs - slabs.spares, pages.partly_used() + others.partly_used);
  counters.stranded_bytes.set(slabs.free_bytes - slabs.spares * kSlabSize, pages.stranded_bytes() + others.stranded);
}

void DeviceState::notify(Change::Kind kind, const Block& block) const {
  if (!observer) return;
  const bool is_live = kind == Change::Kind::kAllocated || kind == Change::Kind::kMoved;
  observer({kind, block.address(), block.requested, block.arena->timeline.stream(), block.pool->id,
            counters.allocated_bytes.all.current, resources.reserved(), moving,
            is_live ? block.pool->away(block) : Away{}});
}

void DeviceState::notify_of_moves(const Pool& pool) {
  blocks.for_each([&](const Block& block) {
    if (block.pool == &pool) notify(Change::Kind::kMoved, block);
  });
}

void DeviceState::notify_of_inherited() const {
  if (!observer) return;
  observer({Change::Kind::kInherited,
            {},
            inherited.allocated,
            {resources.device()},
            kMainPool,
            counters.allocated_bytes.all.current,
            resources.reserved()});
}

Bytes DeviceState::cached() const {
  const PoolStats& others = pools.private_stats();
  const Bytes elsewhere = others.borrowed + others.driver_spilled + others.asleep + counters.spilled.current;
  return excess(resources.reserved() + elsewhere, counters.allocated_bytes.all.current);
}

}  // namespace mmgp
