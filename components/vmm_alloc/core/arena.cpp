#include "components/vmm_alloc/core/arena.h"

#include <vector>

namespace mmgp {

Bytes Arena::borrow_idle(Arena& other, const Pages& pages, Bytes wanted) {
  std::vector<Range> chosen;
  Bytes total = 0;
  other.free.largest_first([&](Run run) {
    if (!other.timeline.has_passed(run.epoch)) return true;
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
  return total;
}

bool Arena::absorb(Arena& other) {
  Epoch latest = 0;
  other.free.largest_first([&](Run run) {
    latest = std::max(latest, run.epoch);
    return true;
  });
  // If the old users may still run, a third stream must wait for this one, which now waits for them.
  const Epoch epoch = other.timeline.has_passed(latest) ? 0 : timeline.now();
  if (other.free.total() == 0 || !timeline.wait_for(other.timeline, latest)) return false;
  while (const auto run = other.free.best_fit(1)) {
    other.free.take(run->range);
    free.add(run->range, epoch);
  }
  return true;
}

}  // namespace mmgp
