#include "components/vmm_alloc/core/policy.h"

namespace mmgp {
namespace {

constexpr Bytes kLargestOrdinaryPage = 16 * MiB;
constexpr Bytes kPageOfASmallJob = 4 * MiB;
constexpr Bytes kFewestPagesAtPeak = 512;
constexpr Bytes kHolesForGrowing = 5;
constexpr std::size_t kMappingsKeptPerPage = 16;
constexpr std::size_t kFewestMappingsKept = 8192;

}  // namespace

Bytes Policy::page_size(Bytes request, Bytes peak, Bytes granule) const {
  const Bytes cap = request >= large_request ? largest_page : std::min(largest_page, kLargestOrdinaryPage);
  const Bytes size = std::min({cap, std::max(peak / kFewestPagesAtPeak, kPageOfASmallJob), request});
  return std::max(granule, round_down(size, granule));
}

Bytes Policy::slack(Bytes peak) { return peak / 500; }

Bytes Policy::slack_for_growing(Bytes request, Bytes peak) {
  return std::min(std::max(kHolesForGrowing * request, peak / 100), peak / 8);
}

std::size_t Policy::mappings_kept(std::size_t pages) {
  return std::max(kMappingsKeptPerPage * pages, kFewestMappingsKept);
}

}  // namespace mmgp
