#include "components/vmm_alloc/core/heap/placer.h"

#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/core/heap/stitch_plan.h"

namespace mmgp {
namespace {

constexpr std::size_t kRunsPassedOver = 3;
constexpr std::size_t kRunsSearchedForAPage = 16;

Bytes total_of(const std::vector<Range>& pieces) {
  Bytes total = 0;
  for (const Range piece : pieces) total += piece.size();
  return total;
}

}  // namespace

std::optional<Place> Placer::find(const BlockRequest& request) {
  if (arenas_.size() == 1 || !streams_share_all()) return find_for_one_stream(request);
  // Streams that share bytes repeat themselves only together, so what all of them hold decides first.
  PlacementCache::Signature everything = PlacementCache::signature(Range::of(Address{request.arena.live}, 1));
  for (const auto& arena : arenas_) everything += arena->live;
  Address& remembered = shared_placements_.recall(everything, request.size);
  std::optional<Place> found = place_at(remembered, request.size);
  if (!found || !reclaim(request.arena, *found)) found = find_for_one_stream(request);
  if (found) remembered = found->range.begin;
  return found;
}

std::optional<Place> Placer::find_for_one_stream(const BlockRequest& request) {
  Address& remembered = placements_.recall(request.arena.live, request.size);
  if (const auto before = place_at(remembered, request.size); before && request.arena.has_free(*before)) return before;
  std::optional<Place> found;
  if (request.is_slab) found = find_page_for_slab(request);
  if (!found && growth_.is_growing(request.size)) found = grow_for_growing_series(request);
  if (!found) found = grow_apart_from_other_kind(request);
  if (!found) found = grow_to_save_time(request);
  if (!found) found = find_cached(request);
  if (!found) found = make_place(request);
  if (found) remembered = found->range.begin;
  return found;
}

std::optional<Place> Placer::place_at(Address address, Bytes size) const {
  if (address == Address{}) return std::nullopt;
  const Range range = Range::of(address, size);
  if (resources_.home_space().contains(address)) return Place{range};
  View* view = views_.covering(range);
  return view ? std::optional(Place{range, view}) : std::nullopt;
}

// Moves the place's bytes to `arena`, if each is free there or in another and the device has finished with it.
bool Placer::reclaim(Arena& arena, const Place& place) {
  if (arena.has_free(place)) return true;
  std::vector<std::pair<Arena*, Range>> moves;
  bool possible = true;
  place.for_each_home([&](Range home) {
    while (possible && !home.empty()) {
      possible = std::any_of(arenas_.begin(), arenas_.end(), [&](const auto& holder) {
        const auto run = holder->free.run_at(home.begin);
        if (!run) return false;
        if (holder.get() != &arena) {
          if (!timeline_.has_passed(run->epoch)) timeline_.catch_up();
          if (!timeline_.has_passed(run->epoch)) return false;
          moves.emplace_back(holder.get(), run->range.clip(home));
        }
        home.begin = run->range.end;
        return true;
      });
    }
  });
  if (!possible) return false;
  for (const auto& [holder, range] : moves) {
    holder->free.take(range);
    arena.free.add(range);
  }
  return true;
}

std::optional<Place> Placer::find_cached(const BlockRequest& request) const {
  std::optional<Range> best;
  std::size_t seen = 0;
  request.arena.free.smallest_first(request.size, [&](Run run) {
    best = run.range;
    return ++seen < kRunsPassedOver && supply_.is_for_other_blocks(request, run.range);
  });
  if (!best) return find_in_views(request);
  return Place{Range::of(supply_.is_medium(request) ? best->end - request.size : best->begin, request.size)};
}

std::optional<Place> Placer::find_in_views(const BlockRequest& request) const {
  if (request.size == request.arena.missed_in_views) return std::nullopt;
  const auto found = views_.find_free(request.arena.free, request.size);
  if (!found) request.arena.missed_in_views = request.size;
  return found;
}

std::optional<Place> Placer::grow_apart_from_other_kind(const BlockRequest& request) {
  if (is_private_) return std::nullopt;
  const auto cached = request.arena.free.best_fit(request.size);
  if (!cached || !supply_.is_rest_of_other_kind(request, cached->range)) return std::nullopt;
  if (const auto other = find_cached(request); other && !cached->range.contains(other->range)) return other;
  return grow_if_room_to_spare(request, supply_.allowance(request, cached->range.size()));
}

std::optional<Place> Placer::grow_to_save_time(const BlockRequest& request) {
  // A graph maps its views once, and keeps its pages for good.
  if (keeps_views_ || supply_.is_warming_up() || is_short_) return std::nullopt;
  const Bytes allowed = supply_.allowance_to_save_time(request);
  if (allowed == 0 || request.arena.free.best_fit(request.size)) return std::nullopt;
  const auto found = grow_if_room_to_spare(request, allowed);
  has_extra_pages_ = has_extra_pages_ || found;
  return found;
}

std::optional<Place> Placer::grow_if_room_to_spare(const BlockRequest& request, Bytes allowed) {
  const Site site = supply_.site_for(request);
  const Bytes wanted = supply_.rounded(request, site, site.needed, allowed);
  if (wanted > allowed || !supply_.has_room_to_spare(wanted)) return std::nullopt;
  return grow_if_possible(request, site, wanted);
}

// A slab that outlives its neighbours keeps its whole page. So it gets a page of its own size, even if larger ones are
// free.
std::optional<Place> Placer::find_page_for_slab(const BlockRequest& request) {
  if (pages_.granule() != kSlabSize) return std::nullopt;
  FreeRuns& free = request.arena.free;
  std::optional<Place> found;
  const auto try_run = [&](Range run) {
    const Range whole = pages_.inside(run);
    if (!whole.empty() && pages_.page_at(whole.end - 1).size() == kSlabSize)
      found = Place{pages_.page_at(whole.end - 1)};
  };
  if (const auto run = free.last_run_before(supply_.after_slabs())) try_run(run->range);
  std::size_t seen = 0;
  free.smallest_first(kSlabSize, [&](Run run) {
    if (!found) try_run(run.range);
    return !found && ++seen < kRunsSearchedForAPage;
  });
  if (found || !supply_.allows_page_for_slab(request)) return found;
  const Range fresh = unless_short([&] { return supply_.add_for_slab(); });
  if (fresh.empty()) return std::nullopt;
  free.add(fresh);
  return Place{fresh};
}

std::optional<Place> Placer::grow_for_growing_series(const BlockRequest& request) {
  if (request.arena.free.best_fit(request.size)) return std::nullopt;
  const Bytes allowance =
      excess(request.peak + Policy::slack_for_growing(request.size, request.peak), pages_.own_bytes());
  if (allowance == 0) return std::nullopt;
  const Site site = supply_.site_for(request);
  if (site.needed > allowance || site.needed > budget_.left_up_to(site.needed)) return std::nullopt;
  return grow_if_possible(request, site, site.needed);
}

std::optional<Place> Placer::grow_for_busy_stream(const BlockRequest& request) {
  const StreamActivity& activity = request.arena.activity;
  const auto is_busy = [&](const auto& other) { return activity.finds_busy(other->activity); };
  if (is_private_ || is_short_ || std::none_of(arenas_.begin(), arenas_.end(), is_busy)) return std::nullopt;
  const Site site = supply_.site_for(request);
  const Bytes unused = excess(request.arena.free.total() + site.needed, request.size);
  if (unused > Policy::spare_of_busy_stream(request.size) || site.needed > budget_.left_up_to(site.needed))
    return std::nullopt;
  return grow_if_possible(request, site, site.needed);
}

std::optional<Place> Placer::make_place(const BlockRequest& request) {
  Arena& arena = request.arena;
  StitchPlan plan = plan_stitch(arena.free, pages_, request.size, true, &arena.index);
  if (plan.missing > 0 && arenas_.size() > 1 && !is_private_) note_whether_short(arena, plan.missing);
  bool has_asked = false;
  while (streams_share() && plan.missing > 0 && steal(arena, plan.missing, has_asked)) {
    if (const auto cached = find_cached(request)) return cached;
    plan = plan_stitch(arena.free, pages_, request.size, true, &arena.index);
  }

  const Bytes granule = pages_.granule();
  const Bytes least = round_up(plan.missing, granule);
  Bytes allowed = supply_.allowance(request);
  if (const auto grown = !has_asked ? grow_for_busy_stream(request) : std::nullopt) return grown;
  if (least == 0 && allowed == 0) return stitch(plan.pieces);
  if (least > 0 && supply_.is_medium(request)) {
    const Bytes step = round_down(Policy::step_for_medium(pages_.own_bytes()), granule);
    if (step > allowed && supply_.has_room_to_spare(step)) allowed = step;
  }
  const Bytes spare = round_down(budget_.left_up_to(std::max(least, allowed)), granule);
  if (least > spare) return std::nullopt;

  // It takes more than the least to fit the block at home.
  const Site site = supply_.site_for(request);
  const Bytes wanted =
      supply_.rounded(request, site, site.needed <= spare ? site.needed : least, std::min(allowed, spare));
  if (wanted > least) {
    if (const auto found = grow_if_possible(request, site, wanted)) return found;
  }
  if (least == 0) return stitch(plan.pieces);
  return grow_and_place(request, site, least);
}

std::optional<Place> Placer::grow_and_place(const BlockRequest& request, const Site& site, Bytes bytes) {
  const Range grown = supply_.add(request, site, bytes);
  FreeRuns& free = request.arena.free;
  free.add(grown);
  if (const auto cached = find_cached(request)) return cached;
  try {
    return stitch(plan_stitch(free, pages_, request.size, true, &request.arena.index).pieces);
  } catch (...) {
    free.take(grown);
    pages_.remove(grown);
    throw;
  }
}

std::optional<Place> Placer::grow_if_possible(const BlockRequest& request, const Site& site, Bytes bytes) {
  return unless_short([&] { return grow_and_place(request, site, bytes); });
}

// A request that could not fit anyway says nothing: cuDNN makes those as a matter of course.
void Placer::note_whether_short(const Arena& arena, Bytes missing) {
  Bytes elsewhere = 0;
  for (const auto& other : arenas_) elsewhere += other.get() == &arena ? 0 : other->free.total();
  if (elsewhere == 0) return;
  const Bytes least = round_up(missing, pages_.granule());
  const Bytes room = budget_.left_up_to(least);
  if (missing <= room + elsewhere) is_short_ = room < least;
}

// The driver is asked for the device's progress only if that could gain something, and once for a request.
bool Placer::steal(Arena& arena, Bytes wanted, bool& has_asked) {
  const auto is_source = [&](const auto& other) {
    return other.get() != &arena && other->free.total() > 0 &&
           (streams_share_all() || arena.activity.may_take_from(other->activity, wanted));
  };
  const auto yields = [&](const auto& other) {
    return is_source(other) && arena.steal(*other, timeline_, pages_, wanted) > 0;
  };
  if (std::none_of(arenas_.begin(), arenas_.end(), is_source)) return false;
  if (!std::exchange(has_asked, true)) timeline_.catch_up();
  return std::any_of(arenas_.begin(), arenas_.end(), yields);
}

Place Placer::stitch(const std::vector<Range>& pieces) {
  MMGP_CHECK(!pieces.empty());
  const std::size_t kept = mappings_kept();
  if (!keeps_views_ && views_.mappings_in_service() > kept) views_.retire_down_to(kept - kept / 8);
  if (!keeps_views_) views_.sweep();
  const std::size_t before = views_.mappings();
  const Place place = views_.stitch(pieces);
  meter_.note_mappings(views_.mappings() - before);
  return place;
}

Place Placer::spill(const BlockRequest& request, Bytes most_in_vram) {
  Arena& arena = request.arena;
  const Bytes granule = pages_.granule();
  std::vector<Range> pieces = plan_lead(arena.free, pages_, most_in_vram, &arena.index);
  const Bytes fresh = round_down(budget_.left_up_to(most_in_vram - total_of(pieces)), granule);
  // A hopeless request takes no VRAM.
  const Bytes least_new = excess(request.size, total_of(pieces) + fresh + arena.free_in_ram.total());
  if (least_new > 0) resources_.ram().require(resources_.driver(), least_new);
  if (fresh > 0) {
    const Range grown =
        unless_short([&] { return supply_.add_anywhere(fresh, supply_.page_size(request), Residence::kVram); });
    if (!grown.empty()) {
      arena.free.add(grown);
      pieces.push_back(grown);
    }
  }

  const Bytes rest = request.size - total_of(pieces);
  const bool alone = pieces.empty();
  StitchPlan plan = plan_stitch(arena.free_in_ram, pages_, rest, alone, &arena.index_in_ram);
  if (plan.missing > 0 && !(alone && arena.free_in_ram.best_fit(rest))) {
    arena.free_in_ram.add(
        supply_.add_anywhere(round_up(plan.missing, granule), round_up(Policy::kSpillPage, granule), Residence::kRam));
    plan = plan_stitch(arena.free_in_ram, pages_, rest, alone, &arena.index_in_ram);
  }
  if (const auto run = alone ? arena.free_in_ram.best_fit(rest) : std::nullopt)
    return {Range::of(run->range.begin, rest)};
  MMGP_CHECK(plan.missing == 0);
  pieces.insert(pieces.end(), plan.pieces.begin(), plan.pieces.end());
  return stitch_once(pieces);
}

// A loop that spills comes to the same pieces again, and `find_cached` looks only at VRAM.
Place Placer::stitch_once(const std::vector<Range>& pieces) {
  PlacementCache::Signature all = 0;
  for (const Range piece : pieces)
    all = PlacementCache::signature(Range::of(Address{all}, PlacementCache::signature(piece)));
  const Bytes size = total_of(pieces);
  Address& before = spill_placements_.recall(all, size);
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
