#include "components/vmm_alloc/core/heap/stitch_plan.h"

#include <doctest/doctest.h>

#include "components/vmm_alloc/sim/gpu.h"

namespace mmgp {
namespace {

// Eight pages of 4 MiB, with nothing free until a test says so. Offsets and sizes are in MiB.
struct EightPages {
  Range at(Bytes begin, Bytes end) const { return {all.begin + begin * MiB, all.begin + end * MiB}; }
  StitchPlan plan(Bytes size, bool with_head = true) const { return plan_stitch(free, pages, size * MiB, with_head); }

  sim::Gpu gpu{{}};
  PinnedBudget ram;
  Resources resources{gpu, 0, ram};
  Pages pages{resources, [](Range, bool) {}};
  Range all = pages.add(resources.home_space().find_gap(32 * MiB), 32 * MiB, 4 * MiB);
  FreeRuns free;
};

TEST_CASE_FIXTURE(EightPages, "a plan is the end of a page, whole pages, and the start of another") {
  for (const Range run : {at(1, 2), at(5, 8), at(12, 16), at(24, 26)}) free.add(run);
  CHECK(plan(9).pieces == std::vector{at(5, 8), at(12, 16), at(24, 26)});
  CHECK(plan(6, false).pieces == std::vector{at(12, 16), at(24, 26)});
  // The run in the middle of the first page touches no boundary, so it is of no use.
  CHECK(plan(10).missing == MiB);
  CHECK(plan(10).pieces.empty());
}

TEST_CASE_FIXTURE(EightPages, "one page does not give a plan both its start and its end") {
  for (const Range run : {at(4, 5), at(6, 8)}) free.add(run);
  CHECK(plan(3).missing == MiB);
  CHECK(plan(2).pieces == std::vector{at(6, 8)});
}

}  // namespace
}  // namespace mmgp
