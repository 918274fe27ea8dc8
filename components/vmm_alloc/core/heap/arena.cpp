#include "components/vmm_alloc/core/heap/arena.h"

#include <vector>

namespace mmgp {
namespace {

// The smaller runs stay, however many they are. A shortage takes those too.
constexpr std::size_t kMostRunsStolen = 64;

}  // namespace

bool Arena::has_free_anywhere(const Place& place) const {
  bool all = true;
  place.for_each_home([&](Range home) {
    while (all && !home.empty()) {
      const auto run = free.run_at(home.begin) ? free.run_at(home.begin) : free_in_ram.run_at(home.begin);
      all = run.has_value();
      if (run) home.begin = run->range.end;
    }
  });
  return all;
}

Bytes Arena::steal(Arena& other, const DeviceTimeline& device, const Pages& pages, Bytes wanted) {
  std::vector<Range> chosen;
  Bytes total = 0;
  std::size_t seen = 0;
  other.free.largest_first([&](Run run) {
    if (++seen > kMostRunsStolen) return false;
    if (!device.has_passed(run.epoch)) return true;
    Range part = run.range;
    if (part.size() > wanted - total) part = part.clip(pages.around(Range::of(part.begin, wanted - total)));
    chosen.push_back(part);
    total += part.size();
    return total < wanted;
  });
  for (const Range range : chosen) {
    other.free.take(range);
    free.add(range);
  }
  missed_in_views = 0;
  other.activity.note_loss(total);
  return total;
}

void Arena::absorb(Arena& other, const DeviceTimeline& device, bool in_ram) {
  std::vector<Range> chosen;
  other.free_where(in_ram).largest_first([&](Run run) {
    if (device.has_passed(run.epoch)) chosen.push_back(run.range);
    return true;
  });
  for (const Range range : chosen) {
    other.free_where(in_ram).take(range);
    free_where(in_ram).add(range);
  }
  missed_in_views = 0;
}

Arena& Arenas::find_or_add(Timeline& timeline) {
  for (const auto& arena : all_) {
    if (&arena->timeline == &timeline) return *(last_ = arena.get());
  }
  const PlacementCache::Signature salt = PlacementCache::signature(Range::of(Address{all_.size()}, 1));
  return *(last_ = all_.emplace_back(std::make_unique<Arena>(timeline, salt)).get());
}

}  // namespace mmgp
