#pragma once

#include <vector>

#include "components/vmm_alloc/core/arena.h"

namespace mmgp {

constexpr Bytes kAlignment = 512;

struct Pool;

// One allocation.
struct Block {
  Extent extent;
  Pool* pool = nullptr;
  Arena* arena = nullptr;
  Bytes requested = 0;
  std::vector<Timeline*> other_streams;  // From record_stream.

  Address address() const { return extent.place.range.begin; }
  Bytes size() const { return extent.place.range.size(); }
};

}  // namespace mmgp
