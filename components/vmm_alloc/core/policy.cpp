#include "components/vmm_alloc/core/policy.h"

namespace mmgp {

double T[16] = {16, 512, 2, 0.002, 0, 0.015, 16, 1, 4, 3, 0, 0, 8, 0.01};

Bytes Policy::page_size(Bytes request, Bytes footprint, Bytes granule) const {
  const Bytes cap = request >= large_request ? largest_page : std::min<Bytes>(largest_page, T[0] * MiB);
  const Bytes size = std::min({cap, std::max<Bytes>(footprint / T[1], T[8] * MiB), std::max<Bytes>(request / T[7], T[2] * MiB)});
  return std::max(granule, round_down(size, granule));
}

Bytes Policy::slack(Bytes peak, double churn) { return peak * std::min(T[3] + T[4] * churn, T[5]); }

std::size_t Policy::mappings_kept(std::size_t pages) { return std::max<std::size_t>(T[6] * pages, 8192); }

}  // namespace mmgp
