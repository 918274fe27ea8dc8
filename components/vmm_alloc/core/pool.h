// Memory that is kept apart from the rest: the main pool, a CUDA graph's, or a user's.
#pragma once

#include <optional>
#include <vector>

#include "components/vmm_alloc/core/block.h"
#include "components/vmm_alloc/core/counters.h"
#include "components/vmm_alloc/core/heap.h"
#include "components/vmm_alloc/core/observer.h"
#include "components/vmm_alloc/core/segments.h"

namespace mmgp {

// What a pool holds, for the statistics.
struct Levels {
  std::uint64_t containers = 0;  // Pages and segments.
  Bytes bytes = 0;
  std::uint64_t partly_used = 0;
  Bytes stranded = 0;
  Bytes borrowed = 0;  // Lent to it, and in none of the above but the last.
  Bytes spilled = 0;   // In use, as is the next.
  Bytes driver_spilled = 0;
  Bytes asleep = 0;
};

// Its bytes are in `segments` if it has those, and otherwise in `heap`, which has the arenas in either case.
struct Pool {
  Pool(PoolId name, Resources& resources, Room& room, DeviceTimeline& timeline, const Policy& policy,
       Pages::Listener listener)
      : id(name), heap(resources, room, timeline, policy, name != kMainPool, std::move(listener)) {}

  bool is_dead() const { return users == 0; }
  bool spills_whole() const { return id == kRamPool || id == kDriverPool; }
  bool is_empty() const { return heap.pages().empty() && segment_bytes() == 0; }
  Bytes segment_bytes() const;
  // Whether it has something that could go back to where it came from: anything, VRAM, or RAM.
  bool has_cache() const;
  bool has_spare_vram() const { return !spills_whole() && (segments ? has_cache() : heap.has_spare_vram()); }
  bool has_spare_ram() const { return spills_whole() ? has_cache() : heap.has_spare_ram(); }
  Levels levels() const;

  std::optional<Extent> allocate_at(Arena& arena, Range range);
  void free(const Block& block);

  Piece piece_of(const Block& block, Piece::State state) const;
  void list_free(std::vector<Piece>& pieces) const;
  // By address. A slab counts as used.
  void list_pages(std::vector<PageUse>& uses) const;
  void validate(const std::vector<Extent>& extents) const;

  const PoolId id;
  Heap heap;
  std::optional<Segments> segments;
  int users = 0;
  int warmups = 0;
  std::size_t holds = 0;  // Blocks, loans, and calls that have let go of the lock.
  bool lends = false;     // To the main pool, in a shortage.
  Stat reserved;
};

}  // namespace mmgp
