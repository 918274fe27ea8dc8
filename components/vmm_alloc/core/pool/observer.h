// What the allocator tells of itself: changes as they happen, and a list of all of its bytes.
#pragma once

#include <functional>

#include "components/vmm_alloc/core/pool/pool_id.h"
#include "components/vmm_alloc/core/streams/timeline.h"

namespace mmgp {

// The part of an allocation that is not in VRAM.
struct Away {
  enum class Kind : std::uint32_t { kNone, kSpilled, kPagedOut, kAsleep };

  Kind kind = Kind::kNone;
  Bytes bytes = 0;
};

struct Change {
  enum class Kind {
    kAllocated,
    kFreeRequested,
    kFreeCompleted,
    kSegmentAdded,
    kSegmentRemoved,
    kMapped,
    kUnmapped,
    kStreamRecorded,
    kPoolReleased,        // Its last user has released the pool.
    kInherited,           // `size` is what the earlier allocator's tensors take now.
    kFreedWhilePagedOut,  // `address` is the tensor's alias.
    kMoved,               // The block may have gone to sleep, or come back to VRAM, at the same address.
  };

  Kind kind;
  Address address;
  Bytes size;  // For a block, this is the size that was requested.
  StreamRef stream;
  PoolId pool;
  Bytes allocated = 0;  // For a block: the device's totals just after the change.
  Bytes reserved = 0;
  // This is set if the pager allocates or frees the block, so that its tensor is neither born nor dead.
  Address alias{};
  Away away{};  // This is set for a block that is allocated or has moved.
};

// It is called under the device's lock, by the thread that made the change.
using Observer = std::function<void(const Change&)>;

// Describes a block at the address that its user has, or free bytes at their home address. Each reserved byte is listed
// once.
struct BlockInfo {
  enum class State { kFree, kAllocated, kAwaitingStreams };
  enum class Container { kPages, kSlab, kSegment };

  Range range;
  Bytes requested = 0;
  State state = State::kFree;
  StreamRef stream;
  PoolId pool;
  Container container = Container::kPages;
  Range whole;               // The slab or segment.
  std::uint64_t serial = 0;  // Segments are numbered in the order of their allocation.
};

// A page or a segment.
struct PageUse {
  enum class Kind { kOrdinary, kGraph, kAsleep, kInRam };

  Bytes size;
  Bytes used;
  Kind kind;
};

}  // namespace mmgp
