// What the allocator tells of itself: changes as they happen, and a list of all of its bytes.
#pragma once

#include <functional>
#include <utility>

#include "components/vmm_alloc/core/timeline.h"

namespace mmgp {

// PyTorch's name for a pool.
using PoolId = std::pair<std::uint64_t, std::uint64_t>;

constexpr PoolId kMainPool{0, 0};
// Each of its blocks is an ordinary allocation of the driver's.
constexpr PoolId kPlainPool{~std::uint64_t{0}, ~std::uint64_t{0}};
// Their blocks are spilled whole: to pinned RAM, and to the driver's ordinary allocations where it oversubscribes.
constexpr PoolId kRamPool{kPlainPool.first, kPlainPool.second - 1};
constexpr PoolId kDriverPool{kPlainPool.first, kPlainPool.second - 2};

constexpr PoolId region_pool(std::uint64_t region) { return {kPlainPool.first - 1, region}; }
constexpr bool is_region(PoolId id) { return id.first == region_pool(0).first; }
// The pool of ordinary allocations that belongs to a graph's pool or a user's, and lives as long.
constexpr std::uint64_t kPlainTwinBit = std::uint64_t{1} << 62;
constexpr PoolId plain_twin(PoolId id) { return {id.first | kPlainTwinBit, id.second}; }
constexpr bool is_plain_twin(PoolId id) { return id.first >> 62 == 1; }
// The others are named by callers.
constexpr bool is_built_in(PoolId id) { return id == kMainPool || id.first == kPlainPool.first || is_region(id); }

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
    kPoolReleased,  // By its last user.
    kInherited,     // `size` is what the earlier allocator's tensors take now.
  };

  Kind kind;
  Address address;
  Bytes size;  // For a block, as it was requested.
  StreamRef stream;
  PoolId pool;
  Bytes allocated = 0;  // For a block: the device's totals just after the change.
  Bytes reserved = 0;
};

// Called under the device's lock, by the thread that made the change.
using Observer = std::function<void(const Change&)>;

// A block, at the address that its user has, or free bytes, at home. Each reserved byte is in one piece.
struct Piece {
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
