#include "components/vmm_alloc/core/common/policy.h"

namespace mmgp {
namespace {

constexpr Bytes kFewestPagesAtPeak = 768;
// Later blocks cut up the pages of a request of this size or more, so those must be small.
constexpr Bytes kSmallestHugeRequest = 256 * MiB;
constexpr Bytes kFewestPagesWithRoom = 32;
constexpr Bytes kLeastSlackWithRoom = 40 * MiB;
constexpr Bytes kFewestPagesForStreams = 256;
constexpr Bytes kHolesForGrowing = 5;
constexpr std::size_t kMappingsKeptPerPage = 16;
constexpr std::size_t kFewestMappingsKept = 8192;
constexpr std::size_t kFewestRationedMappingsKept = 32;
constexpr Bytes kFewestPagesForPaging = 96;
constexpr Bytes kLargestPageForPaging = 32 * MiB;

}  // namespace

Bytes Policy::page_size(Bytes request, Bytes peak, Bytes granule, bool has_room) const {
  Bytes for_job = request >= large_request ? std::min(peak / kFewestPagesAtPeak, request) : 0;
  if (has_room && request >= kOrdinaryPage && request < kSmallestHugeRequest &&
      peak >= kFewestPagesWithRoom * 2 * kOrdinaryPage)
    for_job = 2 * kOrdinaryPage;
  const Bytes size = std::min(largest_page, std::max(for_job, kOrdinaryPage));
  return std::max(granule, round_down(size, granule));
}

Bytes Policy::page_size_for_refills(unsigned early_emptyings, Bytes granule) const {
  return std::max(granule, round_down(largest_page * (early_emptyings > 1 ? 4 : 2), granule));
}

Bytes Policy::page_size_for_streams(Bytes limit, Bytes granule) {
  return std::max(granule, round_down(limit / kFewestPagesForStreams, granule));
}

Bytes Policy::page_size_for_paging(Bytes vram, Bytes granule) {
  return std::max(granule, round_down(std::min(vram / kFewestPagesForPaging, kLargestPageForPaging), granule));
}

Bytes Policy::slack(Bytes peak, bool has_room) {
  return std::max(peak / 500, has_room ? std::min(kLeastSlackWithRoom, peak / 60) : 0);
}

Bytes Policy::slack_for_slabs(Bytes in_slabs, Bytes peak) { return std::min(in_slabs, peak / 4) + kHugePage; }

Bytes Policy::slack_for_growing(Bytes request, Bytes peak) {
  return std::min(std::max(kHolesForGrowing * request, peak / 100), peak / 8);
}

std::size_t Policy::mappings_kept(std::size_t pages, bool addresses_are_rationed) {
  if (addresses_are_rationed) return std::max(pages, kFewestRationedMappingsKept);
  return std::max(kMappingsKeptPerPage * pages, kFewestMappingsKept);
}

}  // namespace mmgp
