#pragma once

#include <vector>

#include "components/vmm_alloc/core/arena.h"
#include "components/vmm_alloc/core/foresight.h"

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
  Foresight::Birth birth;
  int owners = 1;  // Watches and output plans keep it too.
  int loans = 0;
  bool shared = false;  // With other processes.

  Address address() const { return extent.place.range.begin; }
  Bytes size() const { return extent.place.range.size(); }
  View* view() const { return extent.small() ? arena->slabs.view_of(extent.slab) : extent.place.view; }
  // Also of a block in a slab.
  Place place() const { return {extent.place.range, view()}; }
};

}  // namespace mmgp
