#include "components/vmm_alloc/core/heap/page_supply.h"

namespace mmgp {
namespace {

constexpr std::size_t kGapsCompared = 64;

}  // namespace

bool PageSupply::is_rest_of_other_kind(const BlockRequest& request, Range run) const {
  if (!is_medium(request)) return run.begin == lowest_medium_ && pages_.page_at(run.begin).end > run.end;
  return resources_.home_space().gaps().run_at(run.end) && pages_.page_at(run.end - 1).begin < run.begin;
}

PageSupply::Site PageSupply::site_for(const BlockRequest& request) {
  AddressSpace& space = resources_.home_space();
  const bool is_downwards = is_medium(request);
  Range chosen = space.gaps().run_at(space.find_gap(request.size)).value_or(Run{}).range;
  const Range below = space.gaps().run_at(lowest_medium_ - 1).value_or(Run{}).range;
  if (is_downwards && below.size() >= request.size) chosen = below;
  Bytes longest_lead = 0;
  std::size_t seen = 0;
  space.gaps().largest_first([&](Run gap) {
    const Address beside = is_downwards ? gap.range.end : gap.range.begin - 1;
    const Bytes lead = request.arena.free.run_at(beside).value_or(Run{}).range.size();
    if (lead > longest_lead && lead < request.size && lead + gap.range.size() >= request.size) {
      chosen = gap.range;
      longest_lead = lead;
    }
    return ++seen < kGapsCompared;
  });
  return {chosen, is_downwards, longest_lead, round_up(request.size - longest_lead, pages_.granule())};
}

Bytes PageSupply::page_size(const BlockRequest& request) const {
  const Bytes granule = pages_.granule();
  if (warming_up_) return granule;
  const bool has_room = !is_private_ && Policy::leaves_room(request.peak, budget_.capacity());
  Bytes usual = policy_.page_size(request.size, request.peak, granule, has_room);
  if (is_refilling(request) && request.size >= policy_.largest_page)
    usual = policy_.page_size_for_refills(meter_.early_emptyings(), granule);
  if (arenas_.size() > 1) usual = std::min(usual, Policy::page_size_for_streams(budget_.limit(), granule));
  if (!budget_.may_come_to_spill()) return usual;
  if (budget_.is_paged()) return Policy::page_size_for_paging(budget_.capacity(), granule);
  return std::min(usual, round_up(Policy::kSpillPage, granule));
}

Bytes PageSupply::allowance(const BlockRequest& request, Bytes beyond_it) const {
  const Bytes peak = std::max(request.peak, is_refilling(request) ? meter_.held_before_emptying() : 0);
  const bool has_room = !is_private_ && Policy::leaves_room(peak, budget_.capacity());
  return round_down(excess(peak + Policy::slack(peak, has_room) + beyond_it, pages_.own_bytes()), pages_.granule());
}

Bytes PageSupply::allowance_to_save_time(const BlockRequest& request) {
  return round_down(excess(meter_.most_to_hold(request.in_use, request.peak), pages_.own_bytes()), pages_.granule());
}

Bytes PageSupply::rounded(const BlockRequest& request, const Site& site, Bytes least, Bytes allowed) const {
  if (request.size >= Policy::kSmallestLargeBlock) return least;
  return std::max(least, std::min({round_up(least, page_size(request)), allowed, site.gap.size()}));
}

bool PageSupply::has_room_to_spare(Bytes bytes) {
  return budget_.left_up_to(bytes) == bytes && !budget_.may_come_to_spill() &&
         budget_.left_as_last_seen() >= bytes + Policy::room_for_others(budget_.capacity());
}

bool PageSupply::allows_page_for_slab(const BlockRequest& request) {
  const Bytes beyond = Policy::slack_for_slabs(request.arena.slabs.count() * kSlabSize, request.peak);
  return allowance(request, beyond) >= kSlabSize && budget_.left_up_to(kSlabSize) == kSlabSize &&
         !budget_.may_come_to_spill() &&
         budget_.left_as_last_seen() >= Policy::least_room_for_others(budget_.capacity());
}

Range PageSupply::add(const BlockRequest& request, const Site& site, Bytes bytes) {
  const Address at = site.is_downwards ? site.gap.end - bytes : site.gap.begin;
  const Bytes last_page = shares_last_granule(request, site, bytes) ? pages_.granule() : 0;
  const Range grown = pages_.add(at, bytes, page_size(request), Residence::kVram, last_page);
  if (site.is_downwards) lowest_medium_ = grown.begin;
  return grown;
}

Range PageSupply::add_anywhere(Bytes bytes, Bytes page, Residence residence) {
  return pages_.add(resources_.home_space().find_gap(bytes), bytes, page, residence);
}

// These pages lie side by side in the middle of a gap, where they are in the way of neither kind of block.
Range PageSupply::add_for_slab() {
  const Bytes size = kSlabSize;
  AddressSpace& space = resources_.home_space();
  Address at = after_slabs_;
  if (!space.gaps().contains(Range::of(at, size))) {
    const Range gap = space.gaps().run_at(space.find_gap(size)).value_or(Run{}).range;
    at = gap.begin + round_down(gap.size() / 2, size);
  }
  const Range page = pages_.add(at, size, size);
  after_slabs_ = page.end;
  return page;
}

// The next large block begins where this one ends, and would keep all of a larger page there. Under paging and in a
// private heap, what is stranded costs less than the further pages would.
bool PageSupply::shares_last_granule(const BlockRequest& request, const Site& site, Bytes bytes) const {
  if (is_private_ || is_medium(request) || budget_.is_paged() || bytes != site.needed) return false;
  return site.lead + bytes > request.size;
}

bool PageSupply::is_refilling(const BlockRequest& request) const {
  const Bytes before = meter_.held_before_emptying();
  return meter_.early_emptyings() > 0 && !is_private_ && request.in_use + request.size <= before &&
         Policy::leaves_room(before, budget_.capacity());
}

}  // namespace mmgp
