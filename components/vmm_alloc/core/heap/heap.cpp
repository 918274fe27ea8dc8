#include "components/vmm_alloc/core/heap/heap.h"

#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/core/heap/stitch_plan.h"
#include "components/vmm_alloc/core/vm/mover.h"

namespace mmgp {

// Keeps the totals true across a change to one arena's slabs.
class Heap::SlabChange {
 public:
  SlabChange(SlabTotals& totals, const Slabs& slabs) : totals_(totals), slabs_(slabs) { add(~std::size_t{0}); }
  ~SlabChange() { add(1); }
  SlabChange(const SlabChange&) = delete;
  SlabChange& operator=(const SlabChange&) = delete;

 private:
  void add(std::size_t sign) {
    totals_.slabs += sign * slabs_.count();
    totals_.spares += slabs_.has_spare() ? sign : 0;
    totals_.free_runs += sign * slabs_.free().count();
    totals_.free_bytes += sign * slabs_.free().total();
  }

  SlabTotals& totals_;
  const Slabs& slabs_;
};

void Heap::keep_views() {
  placer_.keep_views();
  loans_.note_capture();
}

std::optional<Extent> Heap::allocate(Arena& arena, Bytes size) {
  arena.activity.note_allocation(++allocations_);
  meter_.note_request(size);
  if (has_slabs_ && size <= kLargestSmallBlock) {
    const SlabChange change(slab_totals_, arena.slabs);
    if (const auto extent = arena.slabs.take(size)) return extent;
    BlockRequest request = request_for(arena, kSlabSize);
    request.is_slab = true;
    if (const auto slab = unless_short([&] { return place(request); })) {
      arena.slabs.add(*slab);
      return arena.slabs.take(size);
    }
  }
  // A library's small buffers and the state of random generators are made at first use, and then kept. They must not
  // share a byte with a graph's input.
  const bool avoids_loans = !loans_.empty() && size <= kLargestSmallBlock;
  const BlockRequest request = request_for(arena, size);
  const auto found = avoids_loans ? loans_.place_outside([&] { return place(request); }) : place(request);
  if (!found) return std::nullopt;
  meter_.note_block(&arena, found->range);
  return Extent{*found};
}

std::optional<Extent> Heap::allocate_at(Arena& arena, Range range) {
  if (const auto found = placer_.place_at(range.begin, range.size()); found && arena.has_free_anywhere(*found)) {
    occupy(arena, *found);
    meter_.note_block(&arena, found->range);
    return Extent{*found};
  }
  const SlabChange change(slab_totals_, arena.slabs);
  return arena.slabs.take_at(range);
}

void Heap::free(Arena& arena, const Extent& extent) {
  if (!extent.small()) {
    meter_.note_free(&arena, extent.place.range);
    return vacate(arena, extent.place);
  }
  const SlabChange change(slab_totals_, arena.slabs);
  if (const auto slab = arena.slabs.give_back(extent)) vacate(arena, *slab);
}

bool Heap::free_lender(Arena& arena, const Place& place) {
  Loan* loan = loans_.find(place.range.begin);
  if (!loan) return false;
  leave(arena, place);
  meter_.note_free(&arena, place.range);
  loans_.note_lender_freed(*loan, arena, place);
  return true;
}

bool Heap::gather(Arena& arena) {
  const Bytes before = arena.free.total();
  drop_spare_slabs();
  for (const auto& other : arenas_) {
    if (other.get() == &arena) continue;
    arena.absorb(*other, timeline_, false);
    arena.absorb(*other, timeline_, true);
  }
  return arena.free.total() > before;
}

void Heap::drop_idle_views() {
  drop_spare_slabs();
  timeline_.all_passed();
  views_.retire_down_to(0);
  views_.sweep();
}

void Heap::release_free_pages(bool in_ram_too) {
  drop_idle_views();
  if (arenas_.size() == 0) return;
  Arena& all = **arenas_.begin();
  gather(all);
  const Bytes held = pages_.own_bytes();
  release_whole_pages(all.free);
  meter_.note_emptying(held - pages_.own_bytes(), held, pages_.stranded_bytes());
  if (in_ram_too) release_whole_pages(all.free_in_ram);
  placer_.note_pages_released();
  placer_.forget_shortage();
  usage_.peak_in_use = usage_.in_use;
}

void Heap::release_whole_pages(FreeRuns& free) {
  FreeRuns doomed;
  free.largest_first([&](Run run) {
    const Range whole = pages_.inside(run.range);
    if (whole.empty()) return true;
    pages_.for_each_in(whole, [&](Range page, const PhysicalPage*) {
      if (!loans_.backs_freed_lender(page)) doomed.add(page);
    });
    return true;
  });
  views_.forget_pages(doomed);
  doomed.largest_first([&](Run run) {
    free.take(run.range);
    pages_.remove(run.range);
    return true;
  });
}

Extent Heap::spill(Arena& arena, Bytes size, Bytes most_in_vram) {
  const Place found = placer_.spill(request_for(arena, size), std::min(most_in_vram, size - 1));
  occupy(arena, found);
  meter_.note_block(&arena, found.range);
  return {found};
}

Bytes Heap::spilled_in(const Place& place) const {
  Bytes sum = 0;
  for_each_part(place, [&](Range part, bool in_ram) { sum += in_ram ? part.size() : 0; });
  return sum;
}

void Heap::sleep(bool keep) {
  release_free_pages();
  Mover(resources_, pages_, views_).sleep(keep);
}

void Heap::wake() { Mover(resources_, pages_, views_).wake(); }

// A graph's scratch is free between its replays, and still worth having in VRAM.
void Heap::unspill(VramBudget& budget, const FreeRuns& fixed) {
  if (pages_.ram_bytes() == 0 || pages_.asleep()) return;
  if (!keeps_views()) drop_idle_views();
  Mover mover(resources_, pages_, views_);
  for (const Range page : pages_.in_ram()) {
    if (fixed.contains(page) || budget.left_up_to(page.size()) < page.size()) continue;
    if (!unless_short([&] { return mover.unspill(page), true; })) return;
    Bytes used = page.size();
    for (const auto& arena : arenas_) {
      for (const Run run : arena->free_in_ram.take_all_in(page)) {
        arena->free.add(run.range, run.epoch);
        used -= run.range.size();
      }
    }
    usage_.spilled -= used;
    usage_.in_use += used;
  }
}

bool Heap::has_whole_free_page() const { return pages_.bytes() > usage_.in_use + pages_.stranded_bytes(); }

Bytes Heap::largest_block(const Arena& arena, Bytes room) const {
  const Bytes beyond_reach = arena.free.total() + 1;
  Bytes largest = beyond_reach - plan_stitch(arena.free, pages_, beyond_reach).missing;
  largest += round_down(room, pages_.granule());
  arena.free.largest_first([&](Run run) {
    largest = std::max(largest, run.range.size());
    return false;
  });
  return largest;
}

std::size_t Heap::free_runs() const {
  std::size_t count = 0;
  for (const auto& arena : arenas_) count += arena->free.count();
  return count;
}

BlockRequest Heap::request_for(Arena& arena, Bytes size) const {
  return {arena, size, excess(std::max(usage_.peak_in_use, usage_.in_use + size), pages_.borrowed_bytes()),
          usage_.in_use};
}

std::optional<Place> Heap::place(const BlockRequest& request) {
  const auto found = placer_.find(request);
  if (found) occupy(request.arena, *found);
  return found;
}

void Heap::occupy(Arena& arena, const Place& place) {
  for_each_part(place, [&](Range home, bool in_ram) {
    arena.free_where(in_ram).take(home);
    pages_.note_use(home, true);
    (in_ram ? usage_.spilled : usage_.in_use) += home.size();
  });
  if (place.view) views_.block_added(*place.view);
  arena.live ^= PlacementCache::signature(place.range);
  usage_.peak_in_use = std::max(usage_.peak_in_use, usage_.in_use);
}

// The block's addresses are out of use, whatever becomes of its bytes.
void Heap::leave(Arena& arena, const Place& place) {
  if (place.view) {
    place.view->used_until(timeline_.now());
    Views::block_removed(*place.view);
  }
  arena.live ^= PlacementCache::signature(place.range);
  arena.missed_in_views = 0;
}

void Heap::vacate(Arena& arena, const Place& place) {
  const Epoch now = timeline_.now();
  leave(arena, place);
  for_each_part(place, [&](Range home, bool in_ram) {
    arena.free_where(in_ram).add(home, now);
    pages_.note_use(home, false);
    (in_ram ? usage_.spilled : usage_.in_use) -= home.size();
  });
  if (!loans_.empty()) loans_.quarantine_if_closed(place);
  arena.index.keep_up(arena.free, pages_);
}

void Heap::drop_spare_slabs() {
  for (const auto& arena : arenas_) {
    const SlabChange change(slab_totals_, arena->slabs);
    if (const auto slab = arena->slabs.drop_spare()) vacate(*arena, *slab);
  }
}

void Heap::validate(const std::vector<Extent>& blocks) const {
  // `FreeRuns::add` refuses a byte that it has already, so these sums prove that each byte has one owner.
  FreeRuns everything;
  FreeRuns small;
  std::map<const View*, std::size_t> in_views;
  const auto count = [&](const Place& place) {
    place.for_each_home([&](Range home) { everything.add(home); });
    if (place.view) ++in_views[place.view];
  };
  std::size_t slabs = 0;
  for (const auto& arena : arenas_) {
    arena->free.validate();
    arena->slabs.free().validate();
    slabs += arena->slabs.count();
    for (const bool in_ram : {false, true}) {
      arena->free_where(in_ram).largest_first([&](Run run) {
        pages_.for_each_part(run.range, [&](Range, bool is_in_ram) { MMGP_CHECK(is_in_ram == in_ram); });
        return !everything.add(run.range).empty();
      });
    }
  }
  pages_.validate(everything);
  MMGP_CHECK(everything.total() + usage_.in_use + usage_.spilled == pages_.bytes() + pages_.ram_bytes());
  for (const auto& arena : arenas_) arena->slabs.for_each(count);
  loans_.add_kept_bytes(everything);
  for (const Extent& block : blocks) {
    if (block.small()) {
      small.add(block.place.range);
    } else {
      count(block.place);
    }
  }
  MMGP_CHECK(everything.total() == pages_.bytes() + pages_.ram_bytes());
  MMGP_CHECK(slabs == slab_totals_.slabs && small.total() + slab_totals_.free_bytes == slabs * kSlabSize);
  views_.validate(in_views);
}

}  // namespace mmgp
