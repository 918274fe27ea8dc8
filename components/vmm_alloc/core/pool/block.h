#pragma once

#include <vector>

#include "components/vmm_alloc/core/heap/arena.h"
#include "components/vmm_alloc/core/pool/lifetime_predictor.h"

namespace mmgp {

constexpr Bytes kAlignment = 512;

struct Pool;

// One allocation.
struct Block {
  Extent extent;
  Pool* pool = nullptr;
  Arena* arena = nullptr;
  Bytes requested = 0;
  std::vector<Timeline*> other_streams;  // The streams that record_stream has named.
  LifetimePredictor::Birth birth;
  int owners = 1;  // Input guards and output plans own a block too.
  int loans = 0;
  bool shared = false;  // Other processes may have opened it.

  Address address() const { return extent.place.range.begin; }
  bool is_vacant() const { return arena == nullptr; }
  void vacate() { arena = nullptr; }
  Bytes size() const { return extent.place.range.size(); }
  View* view() const { return extent.small() ? arena->slabs.view_of(extent.slab) : extent.place.view; }
  // The place has the view even for a block in a slab, whose extent has none.
  Place place() const { return {extent.place.range, view()}; }
};

}  // namespace mmgp
