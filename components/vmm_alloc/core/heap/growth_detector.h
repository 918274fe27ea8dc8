// Notices sizes that grow in small, equal steps, as a key-value cache's do.
//
// Such a block never fits the hole that its predecessor leaves, and no view fits it for long. Stitching would map
// pages at every step, so the heap treats it differently.
#pragma once

#include <array>

#include "components/base/units.h"

namespace mmgp {

class GrowthDetector {
 public:
  // Notes a request, and says whether its size is one of a growing series.
  bool is_growing(Bytes size);

 private:
  struct Recent {
    Bytes size = 0;
    Bytes step = 0;  // The growth from the previous size in its series.
    unsigned steps = 0;
    std::uint64_t last_seen = 0;
  };

  std::array<Recent, 32> recent_;
  std::uint64_t clock_ = 0;
};

}  // namespace mmgp
