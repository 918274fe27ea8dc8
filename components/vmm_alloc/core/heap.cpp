#include "components/vmm_alloc/core/heap.h"

#include "components/vmm_alloc/core/errors.h"
#include "components/vmm_alloc/core/stitch_plan.h"

namespace mmgp {
namespace {

constexpr std::size_t kGapsCompared = 64;

}  // namespace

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

Arena& Heap::arena_of(Timeline& timeline) {
  if (last_arena_ && &last_arena_->timeline == &timeline) return *last_arena_;
  for (const auto& arena : arenas_) {
    if (&arena->timeline == &timeline) return *(last_arena_ = arena.get());
  }
  const Habits::Signature salt = Habits::signature(Range::of(Address{arenas_.size()}, 1));
  return *(last_arena_ = arenas_.emplace_back(std::make_unique<Arena>(timeline, salt)).get());
}

std::optional<Extent> Heap::allocate(Arena& arena, Bytes size) {
  if (size <= kLargestSmallBlock) {
    const SlabChange change(slab_totals_, arena.slabs);
    if (const auto extent = arena.slabs.take(size)) return extent;
    if (const auto slab = place(arena, kSlabSize)) {
      arena.slabs.add(*slab);
      return arena.slabs.take(size);
    }
  }
  const auto found = place(arena, size);
  return found ? std::optional(Extent{*found}) : std::nullopt;
}

void Heap::free(Arena& arena, const Extent& extent) {
  if (!extent.small()) return vacate(arena, extent.place);
  const SlabChange change(slab_totals_, arena.slabs);
  if (const auto slab = arena.slabs.give_back(extent)) vacate(arena, *slab);
}

bool Heap::gather(Arena& arena) {
  const Bytes before = arena.free.total();
  drop_spare_slabs();
  for (const auto& other : arenas_) {
    if (other.get() != &arena) arena.absorb(*other);
  }
  return arena.free.total() > before;
}

void Heap::drop_idle_views() {
  drop_spare_slabs();
  for (const auto& arena : arenas_) arena->timeline.all_passed();
  views_.retire_down_to(0);
  views_.sweep();
}

void Heap::release_free_pages() {
  drop_idle_views();
  if (arenas_.empty()) return;
  Arena& all = *arenas_.front();
  gather(all);
  FreeRuns doomed;
  all.free.largest_first([&](Run run) {
    const Range whole = pages_.inside(run.range);
    if (!whole.empty()) doomed.add(whole);
    return true;
  });
  views_.forget_pages(doomed);
  doomed.largest_first([&](Run run) {
    all.free.take(run.range);
    pages_.remove(run.range);
    return true;
  });
  habits_.clear();
  peak_in_use_ = in_use_;
  stitches_ = 0;
}

bool Heap::has_whole_free_page() const { return pages_.bytes() > in_use_ + pages_.stranded_bytes(); }

bool Heap::has_cache() const { return has_whole_free_page() || slab_totals_.spares > 0; }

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

std::optional<Place> Heap::place(Arena& arena, Bytes size) {
  Address& habit = habits_.recall(arena.live, size);
  std::optional<Place> found;
  if (habit != Address{}) found = as_before(arena, Range::of(habit, size));
  if (!found && trends_.is_growing(size)) found = place_growing(arena, size);
  if (!found) found = find_cached(arena, size);
  if (!found) found = make_place(arena, size, false);
  if (!found) return std::nullopt;
  habit = found->range.begin;
  occupy(arena, *found);
  return found;
}

std::optional<Place> Heap::as_before(const Arena& arena, Range range) const {
  if (arena.free.contains(range)) return Place{range};
  const Place place{range, views_.covering(range)};
  if (!place.view) return std::nullopt;
  bool free = true;
  place.for_each_home([&](Range home) { free = free && arena.free.contains(home); });
  return free ? std::optional(place) : std::nullopt;
}

std::optional<Place> Heap::find_cached(const Arena& arena, Bytes size) const {
  if (const auto run = arena.free.best_fit(size)) return Place{Range::of(run->range.begin, size)};
  return views_.find_free(arena.free, size);
}

std::optional<Place> Heap::place_growing(Arena& arena, Bytes size) {
  Bytes unit = 512;
  while (T[10] && unit * 2 <= size / T[10]) unit *= 2;
  const Bytes padded = round_up(size, unit);
  std::optional<Place> found;
  if (const auto run = arena.free.best_fit(padded)) found = Place{Range::of(run->range.begin, padded)};
  if (!found && T[11]) found = views_.find_free(arena.free, padded);
  if (!found) {
    const Bytes peak = std::max(peak_in_use_, in_use_ + size);
    const Site site = growth_site(arena, padded);
    const Bytes at_home = round_up(padded - site.lead, pages_.granule());
    if (pages_.bytes() + at_home <= peak + std::min<Bytes>(std::max<Bytes>(T[9] * size, T[13] * peak), peak / T[12]) && at_home <= room_.left()) {
      grow(arena, site.at, at_home, size);
    }
    found = find_cached(arena, padded);
  }
  if (!found) found = make_place(arena, padded, true);
  if (found) found->range.begin = found->range.end - size;
  return found;
}

std::optional<Place> Heap::make_place(Arena& arena, Bytes size, bool) {
  StitchPlan plan = plan_stitch(arena.free, pages_, size);
  if (plan.missing > 0) {
    for (const auto& other : arenas_) {
      if (other.get() != &arena && other->free.total() > 0) other->timeline.catch_up();
    }
  }
  while (plan.missing > 0 && borrow(arena, plan.missing)) {
    if (const auto cached = find_cached(arena, size)) return cached;
    plan = plan_stitch(arena.free, pages_, size);
  }

  const Bytes granule = pages_.granule();
  const Bytes peak = std::max(peak_in_use_, in_use_ + size);
  const Bytes slack = Policy::slack(peak, static_cast<double>(stitches_));
  const Bytes allowance = round_down(excess(peak + slack, pages_.bytes()), granule);
  if (plan.missing == 0 && allowance == 0) return stitch(plan.pieces);

  const Site site = growth_site(arena, size);
  const Bytes at_home = round_up(size - site.lead, granule);
  const Bytes least = round_up(plan.missing, granule);
  if (least == 0 && at_home > allowance) return stitch(plan.pieces);
  const Bytes room = round_down(room_.left(), granule);
  if (least > room) return std::nullopt;
  Bytes bytes = at_home <= std::min(room, std::max(allowance, least)) ? at_home : least;
  if (bytes == 0) return stitch(plan.pieces);
  const Bytes page = policy_.page_size(size, peak, granule);
  const Bytes gap = resources_.home_space().gaps().run_at(site.at)->range.size();
  bytes = std::max(bytes, std::min({round_up(bytes, page), allowance, room, gap}));

  const Range grown = grow(arena, site.at, bytes, size);
  if (const auto cached = find_cached(arena, size)) return cached;
  try {
    return stitch(plan_stitch(arena.free, pages_, size).pieces);
  } catch (...) {
    arena.free.take(grown);
    pages_.remove(grown);
    throw;
  }
}

bool Heap::borrow(Arena& arena, Bytes wanted) {
  return std::any_of(arenas_.begin(), arenas_.end(), [&](const auto& other) {
    return other.get() != &arena && arena.borrow_idle(*other, pages_, wanted) > 0;
  });
}

Heap::Site Heap::growth_site(const Arena& arena, Bytes size) {
  AddressSpace& space = resources_.home_space();
  Site best{space.find_gap(size), 0};
  std::size_t seen = 0;
  space.gaps().largest_first([&](Run gap) {
    const auto before = arena.free.run_at(gap.range.begin - 1);
    const Bytes lead = before ? before->range.size() : 0;
    if (lead > best.lead && lead + gap.range.size() >= size) best = {gap.range.begin, lead};
    return ++seen < kGapsCompared;
  });
  return best;
}

Range Heap::grow(Arena& arena, Address at, Bytes bytes, Bytes request) {
  const Bytes page = policy_.page_size(request, std::max(peak_in_use_, in_use_ + request), pages_.granule());
  std::vector<Bytes> sizes(bytes / page, page);
  if (bytes % page != 0) sizes.push_back(bytes % page);
  const Range grown = pages_.add(at, sizes);
  arena.free.add(grown);
  return grown;
}

Place Heap::stitch(const std::vector<Range>& pieces) {
  MMGP_CHECK(!pieces.empty());
  const std::size_t kept = Policy::mappings_kept(pages_.count());
  if (views_.mappings_in_service() > kept) views_.retire_down_to(kept - kept / 8);
  views_.sweep();
  ++stitches_;
  return views_.stitch(pieces);
}

void Heap::occupy(Arena& arena, const Place& place) {
  place.for_each_home([&](Range home) {
    arena.free.take(home);
    pages_.note_use(home, true);
  });
  if (place.view) views_.block_added(*place.view);
  arena.live ^= Habits::signature(place.range);
  in_use_ += place.range.size();
  peak_in_use_ = std::max(peak_in_use_, in_use_);
}

void Heap::vacate(Arena& arena, const Place& place) {
  const Epoch now = arena.timeline.now();
  if (place.view) {
    place.view->used_until({&arena.timeline, now});
    Views::block_removed(*place.view);
  }
  place.for_each_home([&](Range home) {
    arena.free.add(home, now);
    pages_.note_use(home, false);
  });
  arena.live ^= Habits::signature(place.range);
  in_use_ -= place.range.size();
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
    arena->free.largest_first([&](Run run) {
      everything.add(run.range);
      return true;
    });
  }
  pages_.validate(everything);
  MMGP_CHECK(everything.total() + in_use_ == pages_.bytes());
  for (const auto& arena : arenas_) arena->slabs.for_each(count);
  for (const Extent& block : blocks) {
    if (block.small()) {
      small.add(block.place.range);
    } else {
      count(block.place);
    }
  }
  MMGP_CHECK(everything.total() == pages_.bytes());
  MMGP_CHECK(slabs == slab_totals_.slabs && small.total() + slab_totals_.free_bytes == slabs * kSlabSize);
  views_.validate(in_views);
}

}  // namespace mmgp
