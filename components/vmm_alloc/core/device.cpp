#include "components/vmm_alloc/core/device.h"

#include <exception>

#include "components/vmm_alloc/core/errors.h"
#include "components/vmm_alloc/core/shortage_text.h"

namespace mmgp {
namespace {

constexpr Bytes kLargestRequest = Bytes{1} << 60;  // Sums of such sizes do not overflow.

}  // namespace

Device::Device(Driver& driver, int index, const Policy& policy)
    : policy_(policy),
      resources_(driver, index),
      streams_(driver, index),
      deferred_([this](const Block& block) { release(block); }) {}

Device::~Device() { resources_.driver().synchronize(resources_.device()); }

Receipt Device::allocate(Bytes requested, StreamRef stream) {
  const std::lock_guard lock(mutex_);
  if (requested > kLargestRequest) report_shortage(requested);
  const Streams::Named named(streams_, stream);
  if (!deferred_.empty()) deferred_.collect();
  if (room_.over_limit() && heap_.has_whole_free_page()) release_cache();
  if (heap_.too_many_mappings() && heap_.views().retired() > 0 && synchronize()) heap_.drop_idle_views();

  Arena& arena = heap_.arena_of(named.timeline());
  const Extent extent = obtain(arena, round_up(requested, kAlignment));
  const Range range = extent.place.range;
  blocks_.add(extent, arena, requested);

  const bool small = extent.small();
  counters_.blocks.add(small, 1);
  counters_.allocated_bytes.add(small, range.size());
  counters_.active_blocks.add(small, 1);
  counters_.active_bytes.add(small, range.size());
  counters_.requested_bytes.add(small, requested);
  counters_.peak_since_mark = std::max(counters_.peak_since_mark, counters_.allocated_bytes.all.current);
  update_levels();
  return receipt(range);
}

Receipt Device::free(Address address) {
  const std::lock_guard lock(mutex_);
  Block& block = find(address);
  const Range range = block.extent.place.range;
  counters_.blocks.remove(block.extent.small(), 1);
  counters_.allocated_bytes.remove(block.extent.small(), range.size());
  if (block.other_streams.empty()) {
    release(block);
  } else {
    deferred_.add(std::move(block));
  }
  blocks_.remove(block);
  return receipt(range);
}

void Device::record_stream(Address address, StreamRef stream) {
  const std::lock_guard lock(mutex_);
  Block& block = find(address);
  const Streams::Named named(streams_, stream);
  Timeline* timeline = &named.timeline();
  // This may be the only chance to ask a stream that could be destroyed.
  if (!timeline->stream().permanent) deferred_.collect();
  auto& others = block.other_streams;
  if (timeline != &block.arena->timeline && std::count(others.begin(), others.end(), timeline) == 0) {
    others.push_back(timeline);
  }
}

void Device::empty_cache() {
  const std::lock_guard lock(mutex_);
  release_cache();
  resources_.finish_cleanups();
}

void Device::set_limits(const Limits& limits) {
  const std::lock_guard lock(mutex_);
  room_.set(limits);
  if (room_.over_limit()) release_cache();
}

void Device::add_peer(int peer) {
  const std::lock_guard lock(mutex_);
  check(resources_.driver(), resources_.driver().enable_peer(resources_.device(), peer), "give a peer access");
  resources_.add_peer(peer);
}

Device::Memory Device::memory() {
  const std::lock_guard lock(mutex_);
  return {room_.left(), resources_.total(), room_.limit(), cached()};
}

Bytes Device::largest_block(StreamRef stream) {
  const std::lock_guard lock(mutex_);
  const Streams::Named named(streams_, stream);
  return heap_.largest_block(heap_.arena_of(named.timeline()), room_.left());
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
  now.small_cached = heap_.slab_totals().free_bytes;
  now.free_runs = heap_.free_runs();
  now.views = heap_.views().count();
  now.retired_views = heap_.views().retired();
  now.mappings = resources_.mappings();
  now.mappings_made = resources_.mappings_made();
  now.driver_calls = resources_.driver().calls();
  return now;
}

void Device::note_failure() {
  const std::lock_guard lock(mutex_);
  ++counters_.events.failures;
}

void Device::reset_peaks() {
  const std::lock_guard lock(mutex_);
  counters_.for_each_stat([](Stat& stat) { stat.peak = stat.current; });
}

void Device::reset_totals() {
  const std::lock_guard lock(mutex_);
  counters_.for_each_stat([](Stat& stat) { stat.added = stat.removed = 0; });
  events_at_reset_ = events();
}

void Device::reset_mark() {
  const std::lock_guard lock(mutex_);
  counters_.peak_since_mark = counters_.allocated_bytes.all.current;
}

void Device::validate() {
  const std::lock_guard lock(mutex_);
  std::vector<Extent> extents = deferred_.extents();
  Bytes allocated = 0;
  blocks_.for_each([&](const Block& block) {
    MMGP_CHECK(blocks_.find(block.address()) == &block && block.size() == round_up(block.requested, kAlignment));
    extents.push_back(block.extent);
    allocated += block.size();
  });
  heap_.validate(extents);
  MMGP_CHECK(allocated == counters_.allocated_bytes.all.current && blocks_.size() == counters_.blocks.all.current);
  MMGP_CHECK(extents.size() == counters_.active_blocks.all.current);
}

// The order of recovery. Each step disturbs the application more than the one before.
Extent Device::obtain(Arena& arena, Bytes size) {
  std::exception_ptr failure;
  const auto attempt = [&]() -> std::optional<Extent> {
    failure = nullptr;
    try {
      return heap_.allocate(arena, size);
    } catch (const DriverError& error) {
      if (error.status != Status::kOutOfMemory) failure = std::current_exception();
      return std::nullopt;
    }
  };
  if (const auto extent = attempt()) return *extent;
  resources_.retry_cleanups();
  if (const auto extent = attempt()) return *extent;

  // cuDNN asks for workspaces that cannot fit, as a matter of course. Those cost no wait.
  if (failure || size <= cached() + room_.left()) {
    ++counters_.events.recoveries;
    const bool collected = deferred_.collect_by_waiting();
    if (heap_.gather(arena) || collected) {
      if (const auto extent = attempt()) return *extent;
    }
    if (synchronize()) {
      heap_.drop_idle_views();
      heap_.gather(arena);
      if (const auto extent = attempt()) return *extent;
    }
  }
  if (failure) std::rethrow_exception(failure);
  resources_.finish_cleanups();
  report_shortage(size);
}

void Device::report_shortage(Bytes size) {
  update_levels();
  throw OutOfMemory(shortage_text(size, resources_, room_, counters_));
}

Block& Device::find(Address address) {
  Block* block = blocks_.find(address);
  if (!block) throw std::invalid_argument("no live allocation starts at this address");
  return *block;
}

void Device::release(const Block& block) {
  heap_.free(*block.arena, block.extent);
  const bool small = block.extent.small();
  counters_.active_blocks.remove(small, 1);
  counters_.active_bytes.remove(small, block.size());
  counters_.requested_bytes.remove(small, block.requested);
  update_levels();
}

bool Device::synchronize() {
  if (!streams_.synchronize()) return false;
  deferred_.collect();
  return true;
}

void Device::release_cache() {
  resources_.retry_cleanups();
  if ((heap_.has_cache() || !deferred_.empty()) && synchronize()) heap_.release_free_pages();
  update_levels();
}

void Device::update_levels() {
  const Heap::SlabTotals& slabs = heap_.slab_totals();
  const Pages& pages = heap_.pages();
  counters_.segments.set(slabs.slabs, pages.count());
  counters_.reserved_bytes.set(slabs.slabs * kSlabSize, resources_.reserved() - slabs.slabs * kSlabSize);
  counters_.stranded_runs.set(slabs.free_runs - slabs.spares, pages.partly_used());
  counters_.stranded_bytes.set(slabs.free_bytes - slabs.spares * kSlabSize, pages.stranded_bytes());
}

Receipt Device::receipt(Range range) const {
  return {range.begin, range.size(), counters_.allocated_bytes.all.current, resources_.reserved(), resources_.device()};
}

Counters::Events Device::events() const {
  return {counters_.events.recoveries, counters_.events.failures, streams_.synchronizations(),
          resources_.pages_created(), resources_.pages_released()};
}

}  // namespace mmgp
