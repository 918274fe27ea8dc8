#include "components/vmm_alloc/core/heap/placement_cache.h"

#include <doctest/doctest.h>

namespace mmgp {
namespace {

TEST_CASE("a placement is recalled only for the same live blocks and the same size") {
  PlacementCache cache;
  const auto live = PlacementCache::signature(Range::of(Address{GiB}, MiB));
  cache.recall(live, 4 * MiB) = Address{2 * GiB};
  CHECK(cache.recall(live, 4 * MiB) == Address{2 * GiB});
  CHECK(cache.recall(live, 5 * MiB) == Address{});
  CHECK(cache.recall(PlacementCache::signature(Range::of(Address{GiB}, 2 * MiB)), 4 * MiB) == Address{});
  cache.clear();
  CHECK(cache.recall(live, 4 * MiB) == Address{});
}

TEST_CASE("placements survive the growth of the table") {
  PlacementCache cache;
  for (Bytes size = 1; size <= 5000; ++size) cache.recall(0, size) = Address{size};
  for (Bytes size = 1; size <= 5000; ++size) REQUIRE(cache.recall(0, size) == Address{size});
}

}  // namespace
}  // namespace mmgp
