#include "components/vmm_alloc/core/device/device.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

// Keeps a pool from being forgotten while it serves a request.
class PoolReference {
 public:
  explicit PoolReference(Pool& pool) : pool_(pool) { ++pool_.references; }
  ~PoolReference() { --pool_.references; }
  PoolReference(const PoolReference&) = delete;
  PoolReference& operator=(const PoolReference&) = delete;

 private:
  Pool& pool_;
};

// Tells observers, while it lives, that blocks come and go for the pager.
class ScopedMove {
 public:
  ScopedMove(DeviceState& state, Address alias) : state_(state) { state_.moving = alias; }
  ~ScopedMove() { state_.moving = Address{}; }
  ScopedMove(const ScopedMove&) = delete;
  ScopedMove& operator=(const ScopedMove&) = delete;

 private:
  DeviceState& state_;
};

}  // namespace

// The analysis cannot tell that `device_.mutex_` is the mutex that the constructor took.
Device::DeviceLock::~DeviceLock() MMGP_UNCHECKED_LOCKS {
  DeviceState& state = device_.state_;
  if (changes_ != Changes::kNone) state.update_stats(changes_ == Changes::kInMainPool ? &state.pools.main() : nullptr);
  if (device_.reclaimer_.has_user_segments()) device_.return_user_segments();
  device_.mutex_.unlock();
}

AllocResult Device::allocate(Bytes requested, const StreamRef& stream, AllocOptions options, Placement placement) {
  for (;;) {
    const DeviceLock lock(*this, Changes::kNone);
    if (requested > kLargestRequest) {
      state_.budget.left();  // The message needs it.
      report_shortage(requested);
    }
    Pool& pool = pool_for(stream, options);
    try {
      if (plans_.empty()) return allocate_in(pool, requested, stream, placement);
      const Block* output = plans_.take_output(pool, requested, stream);
      const AllocResult done =
          output ? result_for(pool, output->extent.place.range) : allocate_in(pool, requested, stream, placement);
      plans_.note_allocation(pool.id, requested, done.address);
      return done;
    } catch (const OutOfMemory&) {
      // The segments go back as the lock ends, and that may make room for another try.
      if (!reclaimer_.has_user_segments()) throw;
    }
  }
}

std::optional<AllocResult> Device::allocate_at_once(Bytes requested, StreamRef stream, AllocOptions options) {
  const DeviceLock lock(*this, Changes::kNone);
  if (requested > kLargestRequest || !plans_.empty() || !pool_for(stream, options).is_main()) return std::nullopt;
  Block* block = try_main_pool(requested, stream);
  return block ? finish_allocation(*block) : AllocResult{};
}

void Device::page_out(Address address, Address alias) {
  const DeviceLock lock(*this, Changes::kInMainPool);
  Block& block = state_.find(address);
  const Bytes requested = block.requested;
  const ScopedMove move(state_, alias);
  drop_owner(block);
  paging_room_.add_paged_out(requested);
}

Address Device::page_in(Address alias, Bytes requested, StreamRef stream, bool may_spill) {
  const DeviceLock lock(*this, Changes::kInMainPool);
  const ScopedMove move(state_, alias);
  paging_room_.remove_paged_out(requested);
  const Block* block = nullptr;
  try {
    block = may_spill ? &allocate_in_pages(state_.pools.main(), requested, stream, Placement::kRam)
                      : try_main_pool(requested, stream);
  } catch (...) {
    paging_room_.add_paged_out(requested);
    throw;
  }
  if (!block) paging_room_.add_paged_out(requested);
  return block ? block->address() : Address{};
}

AllocResult Device::allocate_at(Address address, Bytes requested, StreamRef stream, std::optional<PoolId> id) {
  const Lock lock(mutex_);
  if (requested == 0 || requested > kLargestRequest || raw(address) % kAlignment != 0) {
    throw std::invalid_argument("a block at a given address must be aligned to 512 bytes, and not empty");
  }
  Pool& named = id ? state_.pools.at(*id) : state_.pools.route(stream.handle);
  const bool may_be_plain = !named.segments && !state_.resources.contains(address);
  Pool* const plain_part = may_be_plain ? state_.pools.find(named.id.plain_part()) : nullptr;
  Pool& pool = plain_part ? *plain_part : named;
  // The bytes are in this stream's arena already, so the stream is not touched: it may be gone.
  Arena& arena = pool.heap.arena_of(state_.streams.timeline_of(stream));
  const Range range = Range::of(address, round_up(requested, kAlignment));
  if (!state_.deferred.empty()) state_.deferred.collect();
  auto extent = pool.allocate_at(arena, range);
  if (!extent && !state_.deferred.empty() && state_.synchronize()) extent = pool.allocate_at(arena, range);
  if (!extent) throw std::invalid_argument("the memory at this address is not free in this pool, on this stream");
  return finish_allocation(state_.add_block(pool, arena, *extent, requested));
}

AllocResult Device::free(Address address) {
  const Lock lock(mutex_);
  return drop_owner(state_.find(address));
}

AllocResult Device::drop_owner(Block& block) {
  const Pool& pool = *block.pool;
  const Range range = block.extent.place.range;
  if (--block.owners > 0) return result_for(pool, range);
  if (spiller_.predicts(pool, range.size())) spiller_.note_free(block);
  if (block.shared) exports_.remove(range.begin);
  state_.counters.blocks.remove(block.extent.small(), 1);
  state_.counters.allocated_bytes.remove(block.extent.small(), range.size());
  state_.notify(Change::Kind::kFreeRequested, block);
  if (block.loans > 0) {
    lending_.keep_freed_lender(block);
  } else if (block.other_streams.empty()) {
    state_.release(block);
  } else {
    state_.deferred.add(std::move(block));
  }
  state_.blocks.remove(block);
  return result_for(pool, range);
}

void Device::record_stream(Address address, StreamRef stream) {
  const Lock lock(mutex_);
  Block& block = state_.find(address);
  const ScopedStream named(state_.streams, stream);
  Timeline* timeline = &named.timeline();
  // This may be the only chance to ask a stream that could be destroyed.
  if (!timeline->stream().permanent) state_.deferred.collect();
  auto& others = block.other_streams;
  if (timeline != &block.arena->timeline && std::count(others.begin(), others.end(), timeline) == 0) {
    others.push_back(timeline);
    if (state_.observer)
      state_.observer({Change::Kind::kStreamRecorded, address, block.requested, stream, block.pool->id});
  }
}

void Device::empty_cache(std::optional<PoolId> only) {
  const DeviceLock lock(*this, Changes::kNone);
  if (!only) spiller_.forget_predictions();
  reclaimer_.release_cache(only);
  state_.resources.finish_cleanups();
}

void Device::set_limits(const Limits& limits) {
  const Lock lock(mutex_);
  state_.budget.set(limits);
  state_.pools.main().heap.forget_shortage();
  spiller_.forget_predictions();
}

void Device::open_route(Route route) {
  const DeviceLock lock(*this, Changes::kInMainPool);
  if (Pool* pool = state_.pools.find(route.pool)) {
    // Replays leave no trace in any timeline, and may still run when a warm-up begins. And a capture may use a
    // warm-up's bytes on another stream only once they are idle.
    const bool after_replays = route.warmup && pool->heap.keeps_views();
    if (DeviceState::has_leftovers(*pool) || after_replays || (route.for_capture && pool->warmups > 0))
      state_.synchronize();
    pool->heap.loans().close_all();
    state_.update_stats(pool);
  }
  if (route.for_capture) plans_.note_capture(route.pool);
  // From now on the route's stream is asked whether it captures before any wait for the device, even while the route
  // counts as abandoned.
  if (route.origin) ScopedStream(state_.streams, {state_.resources.device(), *route.origin, true});
  const Lock announcing(state_.captures.announcing);
  state_.pools.open(std::move(route));
}

void Device::close_plan(Serial plan) {
  const DeviceLock lock(*this, Changes::kInAnyPool);
  const OutputPlan closed = plans_.close(plan);
  for (const Address output : closed.outputs()) drop_owner(state_.find(output));
  state_.pools.release(closed.pool());
}

void Device::on_input_freed(Serial guard) {
  const DeviceLock lock(*this, Changes::kInAnyPool);
  drop_owner(state_.find(lending_.on_input_freed(guard)));
}

void Device::add_peer(int peer, bool is_for_pages_only) {
  const Lock lock(mutex_);
  Driver& driver = state_.resources.driver();
  if (!is_for_pages_only) check(driver, driver.enable_peer(state_.resources.device(), peer), "give a peer access");
  state_.streams.add_peer(peer);
  state_.resources.add_peer(peer);
}

// The analysis cannot follow a lock that a destructor takes again.
void Device::call_user(const std::function<void()>& call) MMGP_UNCHECKED_LOCKS {
  Driver& driver = state_.resources.driver();
  mutex_.unlock();
  const std::unique_ptr<Mutex, void (*)(Mutex*)> relock(&mutex_,
                                                        [](Mutex* mutex) MMGP_UNCHECKED_LOCKS { mutex->lock(); });
  driver.run_relaxed(call);
}

void Device::return_user_segments() {
  const auto segments = reclaimer_.take_user_segments();
  if (segments.empty()) return;
  call_user([&] {
    for (const auto& [source, address] : segments) source->free(address);
  });
}

inline Pool& Device::pool_for(StreamRef stream, AllocOptions options) {
  Pool& routed = state_.pools.route(stream.handle, options.plain || options.region != 0);
  if (!routed.is_main()) {
    // A route that is not known to be a capture's may still have one inside it.
    if (!routed.heap.keeps_views() && ScopedStream(state_.streams, stream).timeline().known_to_capture())
      routed.heap.keep_views();
    return options.plain && !routed.segments ? state_.pools.plain_part_of(routed) : routed;
  }
  if (options.plain) return state_.pools.at(kPlainPool);
  if (options.region == 0) return routed;
  Pool& region = state_.pools.region(PoolId::of_region(options.region));
  if (region.heap.pages().asleep()) throw std::runtime_error("a region must be woken before tensors are made in it");
  return region;
}

inline AllocResult Device::allocate_in(Pool& pool, Bytes requested, StreamRef stream, Placement placement) {
  return finish_allocation(pool.segments ? allocate_in_segments(pool, requested, stream)
                                         : allocate_in_pages(pool, requested, stream, placement));
}

inline void Device::prepare(Heap& heap) {
  if (!state_.deferred.empty()) state_.deferred.collect();
  if (state_.budget.over_limit() && state_.pools.main().heap.has_whole_free_page()) reclaimer_.release_cache();
  if (heap.should_check_room()) reclaimer_.release_cache_if_crowded();
  if (heap.too_many_mappings() && heap.views().retired() > 0 && state_.synchronize()) heap.drop_idle_views();
}

// A driver call that fails counts as a shortage. If it matters, the recovery meets it again, and reports it.
Block* Device::try_main_pool(Bytes requested, StreamRef stream) {
  Pool& pool = state_.pools.main();
  const ScopedStream named(state_.streams, stream);
  prepare(pool.heap);
  Arena& arena = pool.heap.arena_of(named.timeline());
  const VramBudget::ScopedStayFull stay_full(state_.budget);
  try {
    const auto extent = pool.heap.allocate(arena, round_up(requested, kAlignment));
    return extent ? &state_.add_block(pool, arena, *extent, requested) : nullptr;
  } catch (const DriverError&) {
    return nullptr;
  }
}

Block& Device::allocate_in_pages(Pool& pool, Bytes requested, StreamRef stream, Placement placement) {
  const PoolReference reference(pool);
  const ScopedStream named(state_.streams, stream);
  Heap& heap = pool.heap;
  prepare(heap);
  Arena& arena = heap.arena_of(named.timeline());
  if (placement == Placement::kRam && state_.spill != Spill::kOff) return spiller_.spill(pool, arena, requested);
  const Bytes size = round_up(requested, kAlignment);
  std::optional<Extent> extent;
  if (placement == Placement::kVramOrAhead && spiller_.predicts(pool, size)) extent = spiller_.spill_ahead(arena, size);
  if (!extent) extent = reclaimer_.allocate_or_recover(pool, arena, size);
  if (extent) return state_.add_block(pool, arena, *extent, requested);
  if (Block* block = pool.is_main() ? reclaimer_.fall_back_to_pool(named.timeline(), requested) : nullptr)
    return *block;
  report_shortage(size, true);
}

Block& Device::allocate_in_segments(Pool& pool, Bytes requested, StreamRef stream) {
  const PoolReference reference(pool);
  Segments& segments = *pool.segments;  // NOLINT(bugprone-unchecked-optional-access): the caller has checked.
  Arena& arena = pool.heap.arena_of(ScopedStream(state_.streams, stream).timeline());
  const Bytes size = round_up(requested, kAlignment);
  if (!state_.deferred.empty()) state_.deferred.collect();
  if (const auto range = segments.take(arena, size)) return state_.add_block(pool, arena, {{*range}}, requested);

  const Bytes whole = segments.size_for(size);
  Address address = new_segment(pool, whole, stream);
  if (address == Address{}) {
    ++state_.counters.events.recoveries;
    reclaimer_.release_cache();
    return_user_segments();
    if (const auto range = segments.take(arena, size)) return state_.add_block(pool, arena, {{*range}}, requested);
    address = new_segment(pool, whole, stream);
  }
  if (address == Address{}) {
    state_.budget.left();
    report_shortage(size);
  }
  segments.add(Range::of(address, whole), arena, state_.resources.pages_created());
  state_.resources.note_reserved(whole);
  if (state_.observer) state_.observer({Change::Kind::kSegmentAdded, address, whole, stream, pool.id});
  MMGP_CHECK(segments.take_at(arena, Range::of(address, size)));
  return state_.add_block(pool, arena, {{Range::of(address, size)}}, requested);
}

// It returns the address 0 if memory is short.
Address Device::new_segment(Pool& pool, Bytes size, StreamRef stream) {
  const auto source = pool.segments ? pool.segments->source() : nullptr;
  if (!source) {
    const VramBudget::ScopedIgnoreHeadroom ignore_headroom(state_.budget);  // Such a block cannot spill.
    if (size > state_.budget.left()) return Address{};
    return unless_short([resources = &state_.resources, size] { return resources->allocate_plain(size); });
  }
  // Only the limit counts: the user's memory need not be VRAM.
  if (size > state_.budget.left_by_limit()) return Address{};
  const VramBudget::Reservation reservation(state_.budget, size);
  Address address{};
  call_user([&] { address = source->allocate(size, stream.handle); });
  return address;
}

AllocResult Device::finish_allocation(Block& block) {
  if (spiller_.predicts(*block.pool, block.size())) spiller_.note_allocation(block);
  AllocResult done = result_for(*block.pool, block.extent.place.range);
  done.fresh_spill = state_.resources.fresh_spill();
  return done;
}

void Device::report_shortage(Bytes size, bool could_spill) {
  state_.update_stats(&state_.pools.main());
  throw OutOfMemory("", size, could_spill);
}

AllocResult Device::result_for(const Pool& pool, Range range) const {
  const Bytes allocated = state_.counters.allocated_bytes.all.current;
  return {range.begin,
          range.size(),
          allocated,
          state_.resources.reserved(),
          state_.resources.device(),
          pool.id.kind == PoolKind::kPlain,
          pool.is_main() || pool.spills_whole()};
}

}  // namespace mmgp
