#include "components/vmm_alloc/core/heap/growth_detector.h"

#include <doctest/doctest.h>

namespace mmgp {
namespace {

TEST_CASE("a size counts as growing from its third equal step, whatever comes between") {
  GrowthDetector detector;
  for (Bytes step = 0; step < 6; ++step) {
    CHECK(detector.is_growing(64 * MiB + step * MiB) == (step >= 3));
    CHECK_FALSE(detector.is_growing(7 * MiB));
  }
  CHECK(detector.is_growing(69 * MiB));
}

TEST_CASE("large steps and falling sizes are no growth") {
  GrowthDetector detector;
  for (Bytes step = 1; step < 9; ++step) {
    CHECK_FALSE(detector.is_growing(step * 16 * MiB));
    CHECK_FALSE(detector.is_growing(GiB - step * MiB));
  }
}

}  // namespace
}  // namespace mmgp
