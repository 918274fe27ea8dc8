// Chooses the free bytes that a new view will put side by side.
#pragma once

#include <vector>

#include "components/vmm_alloc/core/heap/run_index.h"

namespace mmgp {

struct StitchPlan {
  // The end of one partly used page, whole pages, and the start of another. No page occurs twice.
  std::vector<Range> pieces;
  // If this is not 0 there are no pieces, and so many bytes of new pages would make a plan possible.
  Bytes missing = 0;
};

// Without `with_head`, the pieces start at a page boundary, and so can follow others. Without the index of
// `free`, the time can grow with the number of runs.
StitchPlan plan_stitch(const FreeRuns& free, const Pages& pages, Bytes size, bool with_head = true,
                       RunIndex* index = nullptr);
// Chooses pieces that end at a page boundary, with as many bytes as there are, up to `most`.
std::vector<Range> plan_lead(const FreeRuns& free, const Pages& pages, Bytes most, RunIndex* index = nullptr);

}  // namespace mmgp
