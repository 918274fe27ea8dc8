#include "components/ram_alloc/core/heap.h"

#include "components/base/check.h"

namespace mmgp::ram {
namespace {

constexpr int kRunsTriedForASite = 8;
// While the cache has at most this many runs, trimming prefers whole huge pages: releasing part of one would break it
// up for a neighbouring block.
constexpr std::size_t kMostRaggedRuns = 64;

}  // namespace

std::optional<Heap::Placed> Heap::allocate(Bytes size, bool whole_huge_pages) {
  if (const auto run = cached_.best_fit(size)) {
    const Range block = Range::of(run->range.begin, size);
    cached_.take(block);
    vacant_.take(block);
    return Placed{block};
  }
  const auto block = choose_site(size);
  if (!block) return std::nullopt;
  const Range vacancy = vacant_.run_at(block->begin).value_or(Run{}).range;
  const Range extent = whole_huge_pages ? huge_pages_around(*block).clip(vacancy) : *block;
  const AddressSpace::Committed gaps = space_.commit(extent);
  if (!gaps.whole) {
    for (const Range gap : gaps.parts) {
      if (!space_.decommit(gap)) cached_.add(gap);
    }
    if (const Range gone = space_.shrink_at(block->begin); !gone.empty()) vacant_.take(gone);
    return std::nullopt;
  }

  FreeRuns site;  // The site is taken out of the cache for now, so that none of its pages is moved.
  site.add(extent);
  cached_.take_all_in(extent);
  Placed placed{*block};
  bool intact = true;
  for (const Range gap : gaps.parts) {
    if (gap.overlaps(*block)) placed.fresh += gap.clip(*block).size();
    intact = intact && move_cached_pages(gap, placed, site);
  }
  if (intact) {
    site.take(*block);
    vacant_.take(*block);
  }
  for (const Run rest : site.take_all_in(extent)) cached_.add(rest.range);
  return intact ? std::optional(placed) : std::nullopt;
}

void Heap::free(Range block) {
  vacant_.add(block);
  cached_.add(block);
}

Bytes Heap::trim(Bytes most) {
  const Bytes before = cached();
  while (cached() > most && give_back(choose_victim(most))) {
  }
  return before - cached();
}

void Heap::validate() const {
  cached_.validate();
  vacant_.validate();
  cached_.largest_first([&](Run run) {
    MMGP_CHECK(vacant_.contains(run.range));
    return true;
  });
}

// Chooses a block's addresses, over a large cached run if there is room around one, so that the fewest pages move.
std::optional<Range> Heap::choose_site(Bytes size) {
  std::optional<Range> site;
  int tried = 0;
  cached_.largest_first([&](Run run) {
    const Range vacancy = vacant_.run_at(run.range.begin).value_or(Run{}).range;
    if (vacancy.size() >= size) site = Range::of(std::min(run.range.begin, vacancy.end - size), size);
    return !site && ++tried < kRunsTriedForASite;
  });
  if (site) return site;
  if (const auto vacancy = vacant_.best_fit(size)) return Range::of(vacancy->range.begin, size);
  const Range grown = space_.grow(size);
  if (grown.empty()) return std::nullopt;
  vacant_.add(grown);
  return Range::of(grown.begin, size);
}

// Fills `gap` with cached huge pages. Returns false if a move fails, whose target then leaves `site` and the heap for
// good.
bool Heap::move_cached_pages(Range gap, Placed& placed, FreeRuns& site) {
  for (Range wanted = huge_pages_inside(gap); !wanted.empty();) {
    const Range spare = cached_huge_pages();
    if (spare.empty() || !space_.can_move()) break;
    const Range from{spare.end - std::min(spare.size(), wanted.size()), spare.end};
    const Range to = Range::of(wanted.begin, from.size());
    const Range lost = space_.move(from, to.begin);
    give_back(from);
    if (!lost.empty()) {
      site.take(lost);
      vacant_.take(lost);
      return false;
    }
    placed.moved += to.size();
    if (to.overlaps(placed.range)) placed.fresh -= to.clip(placed.range).size();
    wanted.begin = to.end;
  }
  return true;
}

// Returns the huge pages of the smallest cached run that has any. Large runs are spared, because they are the most
// likely to serve a block without a move.
Range Heap::cached_huge_pages() const {
  Range found;
  cached_.smallest_first(kHugePage, [&](Run run) {
    found = huge_pages_inside(run.range);
    return found.empty();
  });
  return found;
}

Range Heap::choose_victim(Bytes most) const {
  const Range whole = most > 0 && cached_.count() <= kMostRaggedRuns ? cached_huge_pages() : Range{};
  if (whole.empty()) return cached_.best_fit(1).value_or(Run{}).range;
  return {whole.end - std::min(whole.size(), round_up(cached() - most, kHugePage)), whole.end};
}

bool Heap::give_back(Range range) {
  if (!space_.decommit(range)) return false;
  cached_.take(range);
  if (const Range gone = space_.shrink_at(range.begin); !gone.empty()) vacant_.take(gone);
  return true;
}

}  // namespace mmgp::ram
