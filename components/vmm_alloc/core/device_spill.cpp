// What a device does when VRAM is short even after the recovery.
#include "components/vmm_alloc/core/device_section.h"
#include "components/vmm_alloc/core/errors.h"

namespace mmgp {
namespace {

// Some libraries judge a tensor by its first byte, and take one in RAM for the host's.
Bytes lead_for(Bytes size) { return std::min(Policy::kOrdinaryPage, size / 4); }

}  // namespace

void Device::set_spill(Spill spill) {
  const std::lock_guard lock(mutex_);
  spill_ = spill;
  room_.set_spills(spill != Spill::kOff);
  foresight_.forget();
}

void Device::release_spare_ram() {
  const std::lock_guard lock(mutex_);
  drop_spare_ram();
}

bool Device::is_outsized(Bytes size) {
  if (size <= Policy::kOrdinaryPage) return false;
  const std::lock_guard lock(mutex_);
  Bytes largest = 0;
  blocks_.for_each([&](const Block& block) { largest = std::max(largest, block.size()); });
  return size / Policy::kOutsized > largest;
}

Bytes Device::unspill() {
  Section section(*this);
  update_levels();
  foresight_.forget();
  if (resources_.spill_pages().current == 0) return 0;
  release_cache();
  wait_for_a_move();
  const Bytes before = counters_.spilled.current;
  pools_.for_each([&](Pool& pool) {
    FreeRuns shared;  // Other processes have these very pages.
    blocks_.for_each([&](const Block& block) {
      if (!block.shared || block.pool != &pool) return;
      block.place().for_each_page(pool.heap.pages(), [&](Range page, const Physical*) {
        if (!shared.contains(page)) shared.add(page);
      });
    });
    pool.heap.unspill(room_, shared);
  });
  update_levels();
  return before - counters_.spilled.current;
}

std::optional<Extent> Device::spill_ahead(Arena& arena, Bytes size) {
  const Bytes demand = foresight_.demand_ahead(size);
  if (demand == 0 || !resources_.has_ram_pages()) return std::nullopt;
  const Bytes wanted = excess(demand, note_capacity() + counters_.spilled.current);
  if (wanted == 0) return std::nullopt;
  try {
    return pools_.main().heap.spill(arena, size, std::max(excess(size, wanted), lead_for(size)));
  } catch (const RamShort&) {
    return std::nullopt;
  } catch (const DriverError&) {
    return std::nullopt;
  }
}

// RAM, then the headroom, then whatever the driver does with an ordinary allocation.
Receipt Device::spill(Pool& pool, Arena& arena, Bytes requested) {
  const Bytes size = round_up(requested, kAlignment);
  const auto in_vram = [&] { return unless_short([&] { return pool.heap.allocate(arena, size); }); };
  Heap& main = pools_.main().heap;
  if (room_.lacks_headroom() && main.has_whole_free_page() && synchronize()) main.release_free_pages(false);
  if (const auto extent = in_vram()) return admit(pool, arena, *extent, requested);
  note_capacity();

  std::string refusal;
  bool dropped = false;
  for (int failures = 0; refusal.empty();) {
    try {
      return spill_to_ram(pool, arena, requested);
    } catch (const RamShort& error) {
      if (std::exchange(dropped, true) || !drop_spare_ram()) refusal = error.what();
    } catch (const DriverError& error) {
      if (error.status == Status::kOutOfMemory) refusal = error.what();
      if (refusal.empty() && ++failures > 1) throw;
    }
  }
  const Room::Headless headless(room_);
  if (const auto extent = in_vram()) return admit(pool, arena, *extent, requested);
  if (pool.id == kMainPool && size + pools_.at(kDriverPool).segment_bytes() <= room_.left_by_limit()) {
    const auto receipt =
        unless_short([&] { return std::optional(spill_whole(pools_.at(kDriverPool), arena.timeline, requested)); });
    if (receipt) return *receipt;
  }
  update_levels();
  throw OutOfMemory(refusal, size);
}

Receipt Device::spill_to_ram(Pool& pool, Arena& arena, Bytes requested) {
  if (!resources_.has_ram_pages()) {
    // Such a block would leave its pool, and a graph or a region must keep all of its own.
    if (pool.id != kMainPool) throw RamShort("this driver has no pages in RAM, which a graph's pool or a region needs");
    return spill_whole(pools_.at(kRamPool), arena.timeline, requested);
  }
  const Bytes size = round_up(requested, kAlignment);
  return admit(pool, arena, pool.heap.spill(arena, size, spill_ == Spill::kWhole ? 0 : size), requested);
}

Receipt Device::spill_whole(Pool& pool, Timeline& timeline, Bytes requested) {
  Segments& segments = *pool.segments;  // NOLINT(bugprone-unchecked-optional-access): both such pools have them.
  Arena& arena = pool.heap.arena_of(timeline);
  const Bytes size = round_up(requested, kAlignment);
  if (const auto range = segments.take(arena, size)) return admit(pool, arena, {{*range}}, requested);
  if (pool.has_cache() && synchronize()) release_idle(pool);
  const Bytes whole = round_up(size, kSlabSize);
  Address address{};
  if (pool.id == kRamPool) {
    auto block =
        std::make_unique<PinnedBlock>(resources_.driver(), resources_.device(), resources_.ram(), kSpillOwner, whole);
    address = block->on_device();
    whole_spills_[address] = std::move(block);
  } else {
    address = resources_.allocate_plain(whole);
  }
  segments.add(Range::of(address, whole), arena, 0);
  resources_.note_spill_taken(whole);
  MMGP_CHECK(segments.take_at(arena, Range::of(address, size)));
  return admit(pool, arena, {{Range::of(address, size)}}, requested);
}

void Device::free_whole_spill(const Pool& pool, Range range) {
  resources_.note_spill_returned(range.size());
  if (pool.id == kRamPool) {
    whole_spills_.erase(range.begin);
  } else {
    resources_.free_plain(range, false);
  }
}

// False if there was none, or a capture keeps it.
bool Device::drop_spare_ram() {
  bool any = false;
  pools_.for_each([&](const Pool& pool) { any = any || (pool.is_dead() && pool.has_spare_ram()); });
  if (!any || !synchronize()) return false;
  repay_loans();
  pools_.for_each([&](Pool& pool) {
    if (!pool.is_dead() || !pool.has_spare_ram()) return;
    release_idle(pool);
    pool.heap.drop_standbys();
  });
  update_levels();
  return true;
}

Bytes Device::note_capacity() {
  const Bytes capacity = excess(resources_.reserved() + room_.left(), counters_.stranded_bytes.all.current);
  foresight_.set_capacity(capacity);
  return capacity;
}

}  // namespace mmgp
