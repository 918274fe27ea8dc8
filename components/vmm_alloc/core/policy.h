// The allocator's trade-offs between memory and driver time.
#pragma once

#include <vector>

#include "components/vmm_alloc/driver/units.h"

namespace mmgp {

struct Policy {
  // Requests from `large_request` up may get pages of `largest_page`.
  Bytes large_request = 256 * MiB;
  Bytes largest_page = 32 * MiB;

  Bytes page_size(Bytes request, Bytes footprint, Bytes granule) const;
  static Bytes slack(Bytes peak, double churn);
  static std::size_t mappings_kept(std::size_t pages);
};

extern double T[16];

}  // namespace mmgp
