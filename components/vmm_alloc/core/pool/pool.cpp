#include "components/vmm_alloc/core/pool/pool.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

void PoolStats::replace(const PoolStats& before, const PoolStats& now) {
  for (const auto figure :
       {&PoolStats::containers, &PoolStats::bytes, &PoolStats::partly_used, &PoolStats::stranded, &PoolStats::borrowed,
        &PoolStats::spilled, &PoolStats::driver_spilled, &PoolStats::asleep}) {
    this->*figure += now.*figure - before.*figure;
  }
}

PoolStats Pool::stats() const {
  const Pages& pages = heap.pages();
  PoolStats sum;
  sum.spilled = heap.spilled();
  if (pages.asleep()) {
    sum.asleep = pages.bytes();
    return sum;
  }
  sum.containers = pages.count() - pages.borrowed_count();
  sum.bytes = pages.own_bytes();
  sum.partly_used = pages.partly_used();
  sum.stranded = pages.stranded_bytes();
  sum.borrowed = pages.borrowed_bytes();
  if (!segments) return sum;
  const Segments::Totals& totals = segments->totals();
  if (spills_whole()) {
    (id.kind == PoolKind::kRamSpill ? sum.spilled : sum.driver_spilled) += totals.used;
  } else {
    sum.containers += totals.segments;
    sum.bytes += totals.bytes;
    sum.partly_used += totals.stranded_runs;
    sum.stranded += totals.stranded;
  }
  return sum;
}

std::optional<Extent> Pool::allocate_at(Arena& arena, Range range) {
  if (!segments) return heap.allocate_at(arena, range);
  return segments->take_at(arena, range) ? std::optional(Extent{{range}}) : std::nullopt;
}

void Pool::free(const Block& block) {
  if (segments) {
    segments->give_back(block.extent.place.range);
  } else {
    heap.free(*block.arena, block.extent);
  }
}

Away Pool::away(const Block& block) const {
  if (heap.pages().asleep()) return {Away::Kind::kAsleep, block.size()};
  const Bytes spilled = spills_whole() ? block.size() : heap.spilled() > 0 ? heap.spilled_in(block.place()) : 0;
  return spilled > 0 ? Away{Away::Kind::kSpilled, spilled} : Away{};
}

BlockInfo Pool::info_of(const Block& block, BlockInfo::State state) const {
  BlockInfo piece{block.extent.place.range, block.requested, state, block.arena->timeline.stream(), id, {}, {}, 0};
  if (segments) {
    const Segments::Segment& segment = segments->around(block.address());
    piece.container = BlockInfo::Container::kSegment;
    piece.whole = segment.range;
    piece.serial = segment.serial;
  } else if (block.extent.small()) {
    piece.container = BlockInfo::Container::kSlab;
    piece.whole = block.arena->slabs.range_of(block.extent.slab);
  }
  return piece;
}

void Pool::list_free(std::vector<BlockInfo>& pieces) const {
  const auto add = [&](Range range, const Arena& arena, BlockInfo::Container container, Range whole,
                       std::uint64_t serial) {
    pieces.push_back({range, 0, BlockInfo::State::kFree, arena.timeline.stream(), id, container, whole, serial});
    return true;
  };
  if (spills_whole() || heap.pages().asleep()) return;
  for (const auto& arena : heap.arenas()) {
    arena->free.largest_first([&](Run run) { return add(run.range, *arena, BlockInfo::Container::kPages, {}, 0); });
    arena->slabs.for_each_free(
        [&](Range range, Range slab) { add(range, *arena, BlockInfo::Container::kSlab, slab, 0); });
  }
  if (!segments) return;
  segments->for_each([&](const Segments::Segment& each) {
    each.free.largest_first(
        [&](Run run) { return add(run.range, *each.arena, BlockInfo::Container::kSegment, each.range, each.serial); });
  });
}

void Pool::list_pages(std::vector<PageUse>& uses) const {
  using Kind = PageUse::Kind;
  const Kind usual = heap.pages().asleep() ? Kind::kAsleep : id.is_private() ? Kind::kGraph : Kind::kOrdinary;
  std::vector<Range> free;
  const auto add = [&](Run run) {
    free.push_back(run.range);
    return true;
  };
  for (const auto& arena : heap.arenas()) {
    arena->free.largest_first(add);
    arena->free_in_ram.largest_first(add);
  }
  std::sort(free.begin(), free.end(), [](Range one, Range other) { return one.begin < other.begin; });
  auto first = free.begin();
  heap.pages().for_each_own([&](Range home, bool in_ram) {
    while (first != free.end() && first->end <= home.begin) ++first;
    Bytes used = home.size();
    for (auto run = first; run != free.end() && run->begin < home.end; ++run) used -= run->clip(home).size();
    uses.push_back({home.size(), used, in_ram ? Kind::kInRam : usual});
  });
  if (!segments) return;
  segments->for_each([&](const Segments::Segment& each) {
    uses.push_back({each.range.size(), each.range.size() - each.free.total(), spills_whole() ? Kind::kInRam : usual});
  });
}

void Pool::validate(const std::vector<Extent>& extents) const {
  MMGP_CHECK(references >= extents.size());
  if (!segments) return heap.validate(extents);
  FreeRuns everything;  // It refuses a byte that it has already.
  for (const Extent& extent : extents) everything.add(extent.place.range);
  segments->for_each([&](const Segments::Segment& segment) {
    segment.free.largest_first([&](Run run) { return !everything.add(run.range).empty(); });
    MMGP_CHECK(everything.contains(segment.range));
  });
  MMGP_CHECK(everything.total() == segment_bytes());
}

}  // namespace mmgp
