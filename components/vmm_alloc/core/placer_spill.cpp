// Places a block that starts in VRAM and ends in RAM.
#include "components/vmm_alloc/core/errors.h"
#include "components/vmm_alloc/core/placer.h"
#include "components/vmm_alloc/core/stitch_plan.h"

namespace mmgp {
namespace {

Bytes total_of(const std::vector<Range>& pieces) {
  Bytes total = 0;
  for (const Range piece : pieces) total += piece.size();
  return total;
}

}  // namespace

Place Placer::spill(const Request& request, Bytes most_in_vram) {
  Arena& arena = request.arena;
  const Bytes granule = pages_.granule();
  std::vector<Range> pieces = plan_lead(arena.free, pages_, most_in_vram);
  const Bytes fresh = round_down(room_.left_up_to(most_in_vram - total_of(pieces)), granule);
  // A hopeless request takes no VRAM.
  const Bytes least_new = excess(request.size, total_of(pieces) + fresh + arena.free_in_ram.total());
  if (least_new > 0) resources_.ram().require(resources_.driver(), least_new);
  if (fresh > 0) {
    const Range grown = unless_short([&] { return add_pages(fresh, page_size(request), Residence::kVram); });
    if (!grown.empty()) {
      arena.free.add(grown);
      pieces.push_back(grown);
    }
  }

  const Bytes rest = request.size - total_of(pieces);
  const bool alone = pieces.empty();
  StitchPlan plan = plan_stitch(arena.free_in_ram, pages_, rest, alone);
  if (plan.missing > 0 && !(alone && arena.free_in_ram.best_fit(rest))) {
    arena.free_in_ram.add(
        add_pages(round_up(plan.missing, granule), round_up(Policy::kSpillPage, granule), Residence::kRam));
    plan = plan_stitch(arena.free_in_ram, pages_, rest, alone);
  }
  if (const auto run = alone ? arena.free_in_ram.best_fit(rest) : std::nullopt)
    return {Range::of(run->range.begin, rest)};
  MMGP_CHECK(plan.missing == 0);
  pieces.insert(pieces.end(), plan.pieces.begin(), plan.pieces.end());
  return stitch_once(pieces);
}

Range Placer::add_pages(Bytes bytes, Bytes page, Residence residence) {
  return pages_.add(resources_.home_space().find_gap(bytes), bytes, page, residence);
}

// A loop that spills comes to the same pieces again, and `find_cached` looks only at VRAM.
Place Placer::stitch_once(const std::vector<Range>& pieces) {
  Habits::Signature all = 0;
  for (const Range piece : pieces) all = Habits::signature(Range::of(Address{all}, Habits::signature(piece)));
  const Bytes size = total_of(pieces);
  Address& before = spill_habits_.recall(all, size);
  if (const auto place = place_at(before, size)) {
    std::vector<Range> homes;
    place->for_each_home([&](Range home) { homes.push_back(home); });
    if (homes == pieces) return *place;
  }
  const Place place = stitch(pieces);
  before = place.range.begin;
  return place;
}

}  // namespace mmgp
