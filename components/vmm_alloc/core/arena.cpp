#include "components/vmm_alloc/core/arena.h"

#include <vector>

namespace mmgp {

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
  other.free.largest_first([&](Run run) {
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
  other.activity.note_loss(total);
  return total;
}

bool Arena::absorb(Arena& other, DeviceTimeline& device, bool in_ram) {
  FreeRuns& theirs = other.free_where(in_ram);
  Epoch latest = 0;
  theirs.largest_first([&](Run run) {
    latest = std::max(latest, run.epoch);
    return true;
  });
  if (theirs.total() == 0 || !device.make_wait(timeline, latest)) return false;
  while (const auto run = theirs.best_fit(1)) {
    theirs.take(run->range);
    free_where(in_ram).add(run->range, run->epoch);
  }
  return true;
}

}  // namespace mmgp
