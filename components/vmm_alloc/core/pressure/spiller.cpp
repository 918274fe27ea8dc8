#include "components/vmm_alloc/core/pressure/spiller.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

// Some libraries judge a tensor by its first byte, and take one in RAM for the host's.
Bytes lead_for(Bytes size) { return std::min(Policy::kOrdinaryPage, size / 4); }

}  // namespace

void Spiller::set_mode(Spill spill) {
  state_.spill = spill;
  state_.budget.set_spills(spill != Spill::kOff);
  predictor_.forget();
}

void Spiller::note_allocation(Block& block) {
  const PoolStats& others = state_.pools.private_stats();
  const Bytes demand = excess(state_.counters.active_bytes.all.current, others.asleep + others.borrowed);
  block.birth = predictor_.note_allocation(block.size(), demand);
}

bool Spiller::is_outsized(Bytes size) {
  if (size <= Policy::kOrdinaryPage) return false;
  Bytes largest = 0;
  state_.blocks.for_each([&](const Block& block) { largest = std::max(largest, block.size()); });
  return size / Policy::kOutsized > largest;
}

Bytes Spiller::unspill() {
  state_.update_stats();
  predictor_.forget();
  if (state_.resources.spill_pages().current == 0) return 0;
  reclaimer_.release_cache();
  state_.require_idle();
  const Bytes before = state_.counters.spilled.current;
  state_.pools.for_each([&](Pool& pool) {
    FreeRuns shared;  // Other processes have these very pages.
    state_.blocks.for_each([&](const Block& block) {
      if (!block.shared || block.pool != &pool) return;
      block.place().for_each_page(pool.heap.pages(), [&](Range page, const PhysicalPage*) {
        if (!shared.contains(page)) shared.add(page);
      });
    });
    const bool had_spilled = pool.heap.spilled() > 0;
    pool.heap.unspill(state_.budget, shared);
    if (had_spilled) state_.notify_of_moves(pool);
  });
  state_.update_stats();
  return before - state_.counters.spilled.current;
}

std::optional<Extent> Spiller::spill_ahead(Arena& arena, Bytes size) {
  const Bytes demand = predictor_.demand_ahead(size);
  if (demand == 0 || !state_.resources.has_ram_pages()) return std::nullopt;
  const Bytes wanted = excess(demand, note_capacity() + state_.counters.spilled.current);
  if (wanted == 0) return std::nullopt;
  try {
    return state_.pools.main().heap.spill(arena, size, std::max(excess(size, wanted), lead_for(size)));
  } catch (const RamShort&) {
    return std::nullopt;
  } catch (const DriverError&) {
    return std::nullopt;
  }
}

// It tries RAM, then the headroom, and last an ordinary allocation, which the driver may oversubscribe.
Block& Spiller::spill(Pool& pool, Arena& arena, Bytes requested) {
  const Bytes size = round_up(requested, kAlignment);
  const auto in_vram = [&] {
    const auto extent = unless_short([&] { return pool.heap.allocate(arena, size); });
    return extent ? &state_.add_block(pool, arena, *extent, requested) : nullptr;
  };
  Heap& main = state_.pools.main().heap;
  if (state_.budget.lacks_headroom() && main.has_whole_free_page() && state_.synchronize())
    main.release_free_pages(false);
  if (Block* block = in_vram()) return *block;
  note_capacity();

  std::string refusal;
  bool dropped = false;
  for (int failures = 0; refusal.empty();) {
    try {
      return spill_to_ram(pool, arena, requested);
    } catch (const RamShort& error) {
      if (std::exchange(dropped, true) || !reclaimer_.release_spare_ram()) refusal = error.what();
    } catch (const DriverError& error) {
      if (error.status == Status::kOutOfMemory) refusal = error.what();
      if (refusal.empty() && ++failures > 1) throw;
    }
  }
  const VramBudget::ScopedIgnoreHeadroom ignore_headroom(state_.budget);
  if (Block* block = in_vram()) return *block;
  if (pool.is_main() && size + state_.pools.at(kDriverSpillPool).segment_bytes() <= state_.budget.left_by_limit()) {
    Pool& oversubscribed = state_.pools.at(kDriverSpillPool);
    if (Block* block = unless_short([&] { return &spill_whole(oversubscribed, arena.timeline, requested); }))
      return *block;
  }
  state_.update_stats();
  throw OutOfMemory(refusal, size);
}

Block& Spiller::spill_to_ram(Pool& pool, Arena& arena, Bytes requested) {
  if (!state_.resources.has_ram_pages()) {
    // Such a block would leave its pool, and a graph or a region must keep all of its own.
    if (!pool.is_main()) throw RamShort("this driver has no pages in RAM, which a graph's pool or a region needs");
    return spill_whole(state_.pools.at(kRamSpillPool), arena.timeline, requested);
  }
  const Bytes size = round_up(requested, kAlignment);
  return state_.add_block(pool, arena, pool.heap.spill(arena, size, state_.spill == Spill::kWhole ? 0 : size),
                          requested);
}

Block& Spiller::spill_whole(Pool& pool, Timeline& timeline, Bytes requested) {
  Segments& segments = *pool.segments;  // NOLINT(bugprone-unchecked-optional-access): both such pools have them.
  Arena& arena = pool.heap.arena_of(timeline);
  const Bytes size = round_up(requested, kAlignment);
  if (const auto range = segments.take(arena, size)) return state_.add_block(pool, arena, {{*range}}, requested);
  if (pool.has_cache() && state_.synchronize()) reclaimer_.release_idle(pool);
  const Bytes whole = round_up(size, kSlabSize);
  std::unique_ptr<PinnedBlock> pinned;
  if (pool.id.kind == PoolKind::kRamSpill) {
    pinned = std::make_unique<PinnedBlock>(state_.resources.driver(), state_.resources.device(), state_.resources.ram(),
                                           kSpillOwner, whole);
  }
  const Address address = pinned ? pinned->on_device() : state_.resources.allocate_plain(whole);
  segments.add(Range::of(address, whole), arena, 0, std::move(pinned));
  state_.resources.note_spill_taken(whole);
  MMGP_CHECK(segments.take_at(arena, Range::of(address, size)));
  return state_.add_block(pool, arena, {{Range::of(address, size)}}, requested);
}

Bytes Spiller::note_capacity() {
  const Bytes capacity =
      excess(state_.resources.reserved() + state_.budget.left(), state_.counters.stranded_bytes.all.current);
  predictor_.set_capacity(capacity);
  return capacity;
}

}  // namespace mmgp
