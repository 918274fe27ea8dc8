// Finds the free runs that are of most use to a view, however many others there are.
//
// It catches up with the runs when it is asked, and during a burst of frees that leaves a thousand new holes. So it
// costs an ordinary loop that makes no view nothing.
#pragma once

#include <array>
#include <set>
#include <tuple>
#include <vector>

#include "components/vmm_alloc/core/vm/pages.h"

namespace mmgp {

// A free run, cut at page boundaries. All three parts are empty if it touches no boundary.
struct RunParts {
  RunParts(Range run, const Pages& pages);

  Range head;  // The end of a partly used page.
  Range whole;
  Range tail;  // The start of a partly used page.
};

class RunIndex {
 public:
  // Returns runs whose whole pages add up to `size` if any do, and those with the largest heads and tails. An index
  // serves one set of runs.
  std::vector<Range> best(const FreeRuns& free, const Pages& pages, Bytes size);
  // Follows each free, so that thousands of new holes do not all fall on the next request.
  void keep_up(const FreeRuns& free, const Pages& pages) {
    if (free.backlog() >= kLargestBacklog) catch_up(free, pages);
  }

 private:
  static constexpr std::size_t kLargestBacklog = 1024;

  // The size of a part, and its run. An entry whose run has changed is dropped when it is met.
  using Entry = std::tuple<Bytes, Address, Address>;

  void catch_up(const FreeRuns& free, const Pages& pages);

  std::array<std::set<Entry>, 3> by_part_;
};

}  // namespace mmgp
