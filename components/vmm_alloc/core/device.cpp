#include "components/vmm_alloc/core/device.h"

#include <exception>

#include "components/vmm_alloc/core/errors.h"
#include "components/vmm_alloc/core/shortage_text.h"

namespace mmgp {
namespace {

constexpr Bytes kLargestRequest = Bytes{1} << 60;  // Sums of such sizes do not overflow.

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

// The device's lock, for calls that may have to call a user's allocator.
class Device::Section {
 public:
  explicit Section(Device& device) : device_(device), lock_(device.mutex_) {}
  ~Section() { return_segments(); }
  Section(const Section&) = delete;
  Section& operator=(const Section&) = delete;

  void call_user(const std::function<void()>& call) {
    lock_.unlock();
    const std::unique_ptr<Section, void (*)(Section*)> relock(this, [](Section* self) { self->lock_.lock(); });
    device_.resources_.driver().run_relaxed(call);
  }

  void return_segments() {
    if (device_.returns_.empty()) return;
    const auto returns = std::exchange(device_.returns_, {});
    call_user([&] {
      for (const auto& [source, address] : returns) source->free(address);
    });
  }

 private:
  Device& device_;
  std::unique_lock<std::mutex> lock_;
};

Device::Device(Driver& driver, int index, const Policy& policy, Captures& captures)
    : policy_(policy),
      resources_(driver, index),
      streams_(driver, index, captures),
      pools_(resources_, room_, policy_, observer_, captures[static_cast<std::size_t>(index)]),
      deferred_([this](const Block& block) { release(block); }) {}

Device::~Device() {
  resources_.driver().synchronize(resources_.device());
  pools_.for_each([&](Pool& pool) {
    if (!pool.segments) return;
    const auto source = pool.segments->source();
    pool.segments->for_each([&](const Segments::Segment& segment) {
      source ? source->free(segment.range.begin) : resources_.free_plain(segment.range);
    });
  });
}

Receipt Device::allocate(Bytes requested, StreamRef stream, bool plain) {
  for (;;) {
    Section section(*this);
    if (requested > kLargestRequest) report_shortage(requested);
    Pool* pool = &pools_.route(stream.handle, plain);
    if (plain && pool->id == kMainPool) pool = &pools_.at(kPlainPool);
    // A route that is not known to be a capture's may still have one inside it.
    if (pool->users > 0 && !pool->heap.keeps_views() &&
        Streams::Named(streams_, stream).timeline().known_to_capture()) {
      pool->heap.keep_views();
    }
    try {
      if (plans_.empty()) return allocate_in(section, *pool, requested, stream);
      const auto output = planned_output(*pool, requested, stream);
      const Receipt done = output ? *output : allocate_in(section, *pool, requested, stream);
      for (auto& [serial, plan] : plans_) {
        plan.concerns(pool->id) ? plan.note_allocation(requested, done.address) : plan.forget(done.address);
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
  }
}

void Device::empty_cache(std::optional<PoolId> only) {
  Section section(*this);
  release_cache(only);
  resources_.finish_cleanups();
}

void Device::set_limits(const Limits& limits) {
  const std::lock_guard lock(mutex_);
  room_.set(limits);
}

void Device::shrink_to_limit() {
  Section section(*this);
  if (room_.over_limit()) release_cache();
}

void Device::add_peer(int peer) {
  const std::lock_guard lock(mutex_);
  check(resources_.driver(), resources_.driver().enable_peer(resources_.device(), peer), "give a peer access");
  resources_.add_peer(peer);
}

void Device::grant_peer(int peer) {
  const std::lock_guard lock(mutex_);
  resources_.add_peer(peer);
}

void Device::set_observer(Observer observer) {
  const std::lock_guard lock(mutex_);
  observer_ = std::move(observer);
}

Receipt Device::allocate_in(Section& section, Pool& pool, Bytes requested, StreamRef stream) {
  return pool.segments ? allocate_in_segments(section, pool, requested, stream)
                       : allocate_in_pages(pool, requested, stream);
}

Receipt Device::allocate_in_pages(Pool& pool, Bytes requested, StreamRef stream) {
  const Streams::Named named(streams_, stream);
  Heap& heap = pool.heap;
  if (!deferred_.empty()) deferred_.collect();
  if (room_.over_limit() && pools_.main().heap.has_whole_free_page()) release_cache();
  if (heap.too_many_mappings() && heap.views().retired() > 0 && synchronize()) heap.drop_idle_views();

  Arena& arena = heap.arena_of(named.timeline());
  try {
    return admit(pool, arena, obtain(pool, arena, round_up(requested, kAlignment)), requested);
  } catch (const OutOfMemory&) {
    if (const auto lent = pool.id == kMainPool ? borrow(named.timeline(), requested) : std::nullopt) return *lent;
    throw;
  }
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
  if (!source) return size > room_.left() ? Address{} : unless_short([&] { return resources_.allocate_plain(size); });
  // Only the limit counts: the user's memory need not be VRAM.
  if (size > room_.left_by_limit()) return Address{};
  const Room::Promise promise(room_, size);
  Address address{};
  section.call_user([&] { address = source->allocate(size, stream.handle); });
  return address;
}

// The order of recovery. Each step disturbs the application more than the one before.
Extent Device::obtain(Pool& pool, Arena& arena, Bytes size) {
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
  if (const auto extent = attempt()) return *extent;
  resources_.retry_cleanups();
  if (const auto extent = attempt()) return *extent;

  // cuDNN asks for workspaces that cannot fit, as a matter of course. Those cost no wait.
  if (failure || size <= cached() + room_.left()) {
    ++counters_.events.recoveries;
    const bool collected = deferred_.collect_by_waiting();
    if ((pool.id == kMainPool && heap.gather(arena)) || collected) {
      if (const auto extent = attempt()) return *extent;
    }
    if (synchronize()) {
      repay_loans();
      if (!heap.keeps_views()) {
        heap.drop_idle_views();
        heap.gather(arena);
      }
      pools_.for_each([&](Pool& other) {
        if (&other != &pool && other.is_dead()) release_idle(other);
      });
      update_levels();
      if (const auto extent = attempt()) return *extent;
    }
  }
  if (failure) std::rethrow_exception(failure);
  resources_.finish_cleanups();
  report_shortage(size);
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

Receipt Device::admit(Pool& pool, Arena& arena, const Extent& extent, Bytes requested) {
  const Block& block = blocks_.add(extent, pool, arena, requested);
  ++pool.holds;
  const bool small = extent.small();
  counters_.blocks.add(small, 1);
  counters_.allocated_bytes.add(small, block.size());
  counters_.active_blocks.add(small, 1);
  counters_.active_bytes.add(small, block.size());
  counters_.requested_bytes.add(small, requested);
  counters_.peak_since_mark = std::max(counters_.peak_since_mark, counters_.allocated_bytes.all.current);
  update_levels(&pool);
  tell(Change::Kind::kAllocated, block);
  return receipt(pool, extent.place.range);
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
  imports_.drop_retired();
  return true;
}

// The main pool has no user, and so counts as dead: its free pages may always go.
void Device::release_cache(std::optional<PoolId> only) {
  const auto chosen = [&](const Pool& pool) { return pool.is_dead() && (!only || pool.id == *only); };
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
  update_levels();
}

// The device is idle.
void Device::release_idle(Pool& pool) {
  if (!pool.segments) return pool.heap.release_free_pages();
  const auto source = pool.segments->source();
  for (const Range range : pool.segments->remove_unused()) {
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

void Device::tell(Change::Kind kind, const Block& block) const {
  if (observer_) observer_({kind, block.address(), block.requested, block.arena->timeline.stream(), block.pool->id});
}

// `changed` is the one pool that may have changed, if the caller knows.
void Device::update_levels(const Pool* changed) {
  if (changed != &pools_.main()) pools_.recount();
  const Heap& heap = pools_.main().heap;
  const Heap::SlabTotals& slabs = heap.slab_totals();
  const Pages& pages = heap.pages();
  const Levels& others = pools_.private_levels();
  counters_.segments.set(slabs.slabs, pages.count() + others.containers);
  counters_.reserved_bytes.set(slabs.slabs * kSlabSize, resources_.reserved() - slabs.slabs * kSlabSize);
  counters_.stranded_runs.set(slabs.free_runs - slabs.spares, pages.partly_used() + others.partly_used);
  counters_.stranded_bytes.set(slabs.free_bytes - slabs.spares * kSlabSize, pages.stranded_bytes() + others.stranded);
}

Receipt Device::receipt(const Pool& pool, Range range) const {
  const Bytes allocated = counters_.allocated_bytes.all.current;
  return {range.begin, range.size(), allocated, resources_.reserved(), resources_.device(), pool.id == kPlainPool};
}

}  // namespace mmgp
