#include "components/vmm_alloc/core/device.h"

#include "components/vmm_alloc/core/device_section.h"
#include "components/vmm_alloc/core/errors.h"

namespace mmgp {
namespace {

class Hold {
 public:
  explicit Hold(Pool& pool) : pool_(pool) { ++pool_.holds; }
  ~Hold() { --pool_.holds; }
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;

 private:
  Pool& pool_;
};

}  // namespace

Device::Device(Driver& driver, int index, const Policy& policy, Captures& captures, Ram& ram)
    : policy_(policy),
      resources_(driver, index, ram),
      captures_(captures),
      streams_(driver, index, captures),
      pools_(resources_, room_, timeline_, policy_, observer_, captures.on(index)),
      deferred_([this](const Block& block) { release(block); }) {}

Device::~Device() {
  resources_.driver().synchronize(resources_.device());
  pools_.for_each([&](Pool& pool) {
    if (!pool.segments) return;
    const auto source = pool.segments->source();
    pool.segments->for_each([&](const Segments::Segment& segment) {
      if (pool.spills_whole()) return free_whole_spill(pool, segment.range);
      source ? source->free(segment.range.begin) : resources_.free_plain(segment.range);
    });
  });
}

Receipt Device::allocate(Bytes requested, StreamRef stream, Wishes wishes, Reach reach) {
  for (;;) {
    Section section(*this);
    if (requested > kLargestRequest) report_shortage(requested);
    Pool& pool = pool_for(stream, wishes);
    try {
      if (plans_.empty()) return allocate_in(section, pool, requested, stream, reach);
      const auto output = planned_output(pool, requested, stream);
      const Receipt done = output ? *output : allocate_in(section, pool, requested, stream, reach);
      for (auto& [serial, plan] : plans_) {
        plan.concerns(pool.id) ? plan.note_allocation(requested, done.address) : plan.forget(done.address);
      }
      return done;
    } catch (const OutOfMemory&) {
      if (returns_.empty()) throw;
    }
  }
}

Receipt Device::allocate_at(Address address, Bytes requested, StreamRef stream, std::optional<PoolId> id) {
  const std::lock_guard lock(mutex_);
  if (requested == 0 || requested > kLargestRequest || raw(address) % kAlignment != 0) {
    throw std::invalid_argument("a block at a given address must be aligned to 512 bytes, and not empty");
  }
  Pool& pool = id ? pools_.at(*id) : pools_.route(stream.handle);
  // The bytes are in this stream's arena already, so the stream is not touched: it may be gone.
  Arena& arena = pool.heap.arena_of(streams_.timeline_of(stream));
  const Range range = Range::of(address, round_up(requested, kAlignment));
  if (!deferred_.empty()) deferred_.collect();
  auto extent = pool.allocate_at(arena, range);
  if (!extent && !deferred_.empty() && synchronize()) extent = pool.allocate_at(arena, range);
  if (!extent) throw std::invalid_argument("the memory at this address is not free in this pool, on this stream");
  return admit(pool, arena, *extent, requested);
}

Receipt Device::free(Address address) {
  const std::lock_guard lock(mutex_);
  return disown(find(address));
}

Receipt Device::disown(Block& block) {
  const Pool& pool = *block.pool;
  const Range range = block.extent.place.range;
  if (--block.owners > 0) return receipt(pool, range);
  if (foresees(pool, range.size())) foresight_.note_free(block.birth);
  if (block.shared) exports_.remove(range.begin);
  counters_.blocks.remove(block.extent.small(), 1);
  counters_.allocated_bytes.remove(block.extent.small(), range.size());
  tell(Change::Kind::kFreeRequested, block);
  if (block.loans > 0) {
    keep_for_loans(block);
  } else if (block.other_streams.empty()) {
    release(block);
  } else {
    deferred_.add(std::move(block));
  }
  blocks_.remove(block);
  return receipt(pool, range);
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
    if (observer_) observer_({Change::Kind::kStreamRecorded, address, block.requested, stream, block.pool->id});
  }
}

void Device::empty_cache(std::optional<PoolId> only) {
  Section section(*this);
  if (!only) foresight_.forget();
  release_cache(only);
  resources_.finish_cleanups();
}

void Device::set_limits(const Limits& limits) {
  const std::lock_guard lock(mutex_);
  room_.set(limits);
  pools_.main().heap.forget_shortage();
  foresight_.forget();
}

void Device::shrink_to_limit() {
  Section section(*this);
  if (room_.over_limit()) release_cache();
}

void Device::add_peer(int peer) {
  const std::lock_guard lock(mutex_);
  check(resources_.driver(), resources_.driver().enable_peer(resources_.device(), peer), "give a peer access");
  streams_.add_peer(peer);
  resources_.add_peer(peer);
}

void Device::grant_peer(int peer) {
  const std::lock_guard lock(mutex_);
  streams_.add_peer(peer);
  resources_.add_peer(peer);
}

void Device::set_observer(Observer observer) {
  const std::lock_guard lock(mutex_);
  observer_ = std::move(observer);
  if (inherited_.reserved > 0) tell_inherited();
}

bool Device::ask_neighbours(Bytes size, bool could_spill) {
  const std::lock_guard lock(mutex_);
  return !streams_.may_be_capturing() && neighbours_.ask_for(size, could_spill && spill_ != Spill::kOff);
}

bool Device::make_way(Bytes size) {
  Section section(*this);
  const Bytes own_cache = excess(cached(), excess(inherited_.reserved, inherited_.allocated));
  if (room_.left() < (size > 0 ? size + Policy::kOrdinaryPage : own_cache)) release_cache(kMainPool);
  return size <= room_.left_by_limit();
}

void Device::set_inherited(const Inherited& now) {
  const std::lock_guard lock(mutex_);
  const Inherited before = std::exchange(inherited_, now);
  counters_.blocks.resize_part(before.blocks, now.blocks);
  counters_.active_blocks.resize_part(before.blocks, now.blocks);
  counters_.allocated_bytes.resize_part(before.allocated, now.allocated);
  counters_.active_bytes.resize_part(before.allocated, now.allocated);
  counters_.requested_bytes.resize_part(before.requested, now.requested);
  resources_.note_inherited(before.reserved, now.reserved);
  update_levels();
  Stat& allocated = counters_.allocated_bytes.all;
  allocated.peak = std::max(allocated.peak, now.peak_allocated);
  counters_.reserved_bytes.all.peak = std::max(counters_.reserved_bytes.all.peak, now.peak_reserved);
  counters_.peak_since_mark = std::max(counters_.peak_since_mark, allocated.current);
  tell_inherited();
}

bool Device::wait_until_idle() {
  const std::lock_guard lock(mutex_);
  pools_.discount_abandoned_captures();
  return synchronize();
}

Pool& Device::pool_for(StreamRef stream, Wishes wishes) {
  Pool& routed = pools_.route(stream.handle, wishes.plain || wishes.region != 0);
  if (routed.id != kMainPool) {
    // A route that is not known to be a capture's may still have one inside it.
    if (!routed.heap.keeps_views() && Streams::Named(streams_, stream).timeline().known_to_capture())
      routed.heap.keep_views();
    return wishes.plain && !routed.segments ? pools_.plain_twin_of(routed) : routed;
  }
  if (wishes.plain) return pools_.at(kPlainPool);
  if (wishes.region == 0) return routed;
  Pool& region = pools_.region(region_pool(wishes.region));
  if (region.heap.pages().asleep()) throw std::runtime_error("a region must be woken before tensors are made in it");
  return region;
}

Receipt Device::allocate_in(Section& section, Pool& pool, Bytes requested, StreamRef stream, Reach reach) {
  return pool.segments ? allocate_in_segments(section, pool, requested, stream)
                       : allocate_in_pages(pool, requested, stream, reach);
}

Receipt Device::allocate_in_pages(Pool& pool, Bytes requested, StreamRef stream, Reach reach) {
  const Hold hold(pool);
  const Streams::Named named(streams_, stream);
  Heap& heap = pool.heap;
  if (!deferred_.empty()) deferred_.collect();
  if (room_.over_limit() && pools_.main().heap.has_whole_free_page()) release_cache();
  if (heap.too_many_mappings() && heap.views().retired() > 0 && synchronize()) heap.drop_idle_views();

  Arena& arena = heap.arena_of(named.timeline());
  if (reach == Reach::kRam && spill_ != Spill::kOff) return spill(pool, arena, requested);
  const Bytes size = round_up(requested, kAlignment);
  std::optional<Extent> extent;
  if (reach == Reach::kVramOrAhead && foresees(pool, size)) extent = spill_ahead(arena, size);
  if (!extent) extent = obtain(pool, arena, size);
  if (extent) return admit(pool, arena, *extent, requested);
  if (const auto lent = pool.id == kMainPool ? borrow(named.timeline(), requested) : std::nullopt) return *lent;
  report_shortage(size, true);
}

Receipt Device::allocate_in_segments(Section& section, Pool& pool, Bytes requested, StreamRef stream) {
  const Hold hold(pool);
  Segments& segments = *pool.segments;  // NOLINT(bugprone-unchecked-optional-access): the caller has checked.
  Arena& arena = pool.heap.arena_of(Streams::Named(streams_, stream).timeline());
  const Bytes size = round_up(requested, kAlignment);
  if (!deferred_.empty()) deferred_.collect();
  if (const auto range = segments.take(arena, size)) return admit(pool, arena, {{*range}}, requested);

  const Bytes whole = segments.size_for(size);
  Address address = new_segment(section, pool, whole, stream);
  if (address == Address{}) {
    ++counters_.events.recoveries;
    release_cache();
    section.return_segments();
    if (const auto range = segments.take(arena, size)) return admit(pool, arena, {{*range}}, requested);
    address = new_segment(section, pool, whole, stream);
  }
  if (address == Address{}) report_shortage(size);
  segments.add(Range::of(address, whole), arena, resources_.pages_created());
  resources_.note_reserved(whole);
  if (observer_) observer_({Change::Kind::kSegmentAdded, address, whole, stream, pool.id});
  MMGP_CHECK(segments.take_at(arena, Range::of(address, size)));
  return admit(pool, arena, {{Range::of(address, size)}}, requested);
}

// The address 0 if memory is short.
Address Device::new_segment(Section& section, Pool& pool, Bytes size, StreamRef stream) {
  const auto source = pool.segments ? pool.segments->source() : nullptr;
  if (!source) {
    const Room::Headless headless(room_);  // Such a block cannot spill.
    return size > room_.left() ? Address{} : unless_short([&] { return resources_.allocate_plain(size); });
  }
  // Only the limit counts: the user's memory need not be VRAM.
  if (size > room_.left_by_limit()) return Address{};
  const Room::Promise promise(room_, size);
  Address address{};
  section.call_user([&] { address = source->allocate(size, stream.handle); });
  return address;
}

Receipt Device::admit(Pool& pool, Arena& arena, const Extent& extent, Bytes requested) {
  Block& block = blocks_.add(extent, pool, arena, requested);
  ++pool.holds;
  const bool small = extent.small();
  counters_.blocks.add(small, 1);
  counters_.allocated_bytes.add(small, block.size());
  counters_.active_blocks.add(small, 1);
  counters_.active_bytes.add(small, block.size());
  counters_.requested_bytes.add(small, requested);
  counters_.peak_since_mark = std::max(counters_.peak_since_mark, counters_.allocated_bytes.all.current);
  if (foresees(pool, block.size())) {
    const Levels& others = pools_.private_levels();
    block.birth = foresight_.note_allocation(
        block.size(), excess(counters_.active_bytes.all.current, others.asleep + others.borrowed));
  }
  update_levels(&pool);
  tell(Change::Kind::kAllocated, block);
  Receipt done = receipt(pool, extent.place.range);
  done.fresh_spill = resources_.fresh_spill();
  return done;
}

void Device::report_shortage(Bytes size, bool could_spill) {
  update_levels();
  throw OutOfMemory("", size, could_spill);
}

Block& Device::find(Address address) {
  Block* block = blocks_.find(address);
  if (!block) throw std::invalid_argument("no live allocation starts at this address");
  return *block;
}

void Device::release(const Block& block) {
  block.pool->free(block);
  --block.pool->holds;
  note_released(block);
}

void Device::note_released(const Block& block) {
  const bool small = block.extent.small();
  counters_.active_blocks.remove(small, 1);
  counters_.active_bytes.remove(small, block.size());
  counters_.requested_bytes.remove(small, block.requested);
  update_levels(block.pool);
  tell(Change::Kind::kFreeCompleted, block);
}

bool Device::synchronize() {
  if (!streams_.synchronize()) return false;
  deferred_.collect();
  timeline_.all_passed();
  imports_.drop_retired();
  return true;
}

void Device::tell(Change::Kind kind, const Block& block) const {
  if (!observer_) return;
  observer_({kind, block.address(), block.requested, block.arena->timeline.stream(), block.pool->id,
             counters_.allocated_bytes.all.current, resources_.reserved()});
}

void Device::tell_inherited() const {
  if (!observer_) return;
  observer_({Change::Kind::kInherited,
             {},
             inherited_.allocated,
             {resources_.device()},
             kMainPool,
             counters_.allocated_bytes.all.current,
             resources_.reserved()});
}

// `changed` is the one pool that may have changed, if the caller knows.
void Device::update_levels(const Pool* changed) {
  if (changed != &pools_.main()) pools_.recount();
  const Heap& heap = pools_.main().heap;
  const Heap::SlabTotals& slabs = heap.slab_totals();
  const Pages& pages = heap.pages();
  const Levels& others = pools_.private_levels();
  counters_.spilled.set(heap.spilled() + others.spilled);
  counters_.segments.set(slabs.slabs, pages.count() + others.containers + inherited_.segments);
  counters_.reserved_bytes.set(slabs.slabs * kSlabSize, resources_.reserved() - slabs.slabs * kSlabSize);
  counters_.stranded_runs.set(slabs.free_runs - slabs.spares, pages.partly_used() + others.partly_used);
  counters_.stranded_bytes.set(slabs.free_bytes - slabs.spares * kSlabSize, pages.stranded_bytes() + others.stranded);
}

Receipt Device::receipt(const Pool& pool, Range range) const {
  const Bytes allocated = counters_.allocated_bytes.all.current;
  return {range.begin, range.size(), allocated, resources_.reserved(), resources_.device(), pool.id == kPlainPool};
}

}  // namespace mmgp
