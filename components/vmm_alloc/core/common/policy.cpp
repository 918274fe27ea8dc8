#include "components/vmm_alloc/core/common/policy.h"

namespace mmgp {
namespace {

constexpr Bytes kFewestPagesAtPeak = 384;
constexpr Bytes kFewestPagesForStreams = 256;
constexpr Bytes kHolesForGrowing = 5;
constexpr std::size_t kMappingsKeptPerPage = 16;
constexpr std::size_t kFewestMappingsKept = 8192;
constexpr std::size_t kFewestRationedMappingsKept = 32;
constexpr Bytes kFewestPagesForPaging = 96;
constexpr Bytes kLargestPageForPaging = 32 * MiB;

}  // namespace

Bytes Policy::page_size(Bytes request, Bytes peak, Bytes granule) const {
  const Bytes for_job = request >= large_request ? std::min(peak / kFewestPagesAtPeak, request) : 0;
  const Bytes size = std::min(largest_page, std::max(for_job, kOrdinaryPage));
  return std::max(granule, round_down(size, granule));
}

Bytes Policy::page_size_for_streams(Bytes limit, Bytes granule) {
  return std::max(granule, round_down(limit / kFewestPagesForStreams, granule));
}

Bytes Policy::page_size_for_paging(Bytes vram, Bytes granule) {
  return std::max(granule, round_down(std::min(vram / kFewestPagesForPaging, kLargestPageForPaging), granule));
}

Bytes Policy::slack(Bytes peak) { return peak / 333; }

Bytes Policy::slack_for_growing(Bytes request, Bytes peak) {
  return std::min(std::max(kHolesForGrowing * request, peak / 100), peak / 8);
}

std::size_t Policy::mappings_kept(std::size_t pages, bool addresses_are_rationed) {
  if (addresses_are_rationed) return std::max(pages, kFewestRationedMappingsKept);
  return std::max(kMappingsKeptPerPage * pages, kFewestMappingsKept);
}

}  // namespace mmgp
