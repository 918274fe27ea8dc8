// Memory that is kept apart from the rest: the main pool, a CUDA graph's, or a user's.
#pragma once

#include <optional>
#include <vector>

#include "components/vmm_alloc/core/common/counters.h"
#include "components/vmm_alloc/core/heap/heap.h"
#include "components/vmm_alloc/core/pool/block.h"
#include "components/vmm_alloc/core/pool/observer.h"
#include "components/vmm_alloc/core/pool/segments.h"

namespace mmgp {

// What a pool holds, for the statistics.
struct PoolStats {
  std::uint64_t containers = 0;  // Pages and segments.
  Bytes bytes = 0;
  std::uint64_t partly_used = 0;
  Bytes stranded = 0;
  Bytes borrowed = 0;  // The bytes that are lent to the pool. Of the figures above, only the last counts them.
  Bytes spilled = 0;   // This and the next figure count bytes that are in use.
  Bytes driver_spilled = 0;
  Bytes asleep = 0;

  // Takes one pool's figures out of this sum, and puts its new ones in.
  void replace(const PoolStats& before, const PoolStats& now);
};

// Its bytes are in `segments` if it has those, and otherwise in `heap`, which has the arenas in either case.
struct Pool {
  Pool(PoolId name, Resources& resources, VramBudget& budget, DeviceTimeline& timeline, const Policy& policy,
       Pages::Listener listener)
      : id(name), heap(resources, budget, timeline, policy, name.kind != PoolKind::kMain, std::move(listener)) {}

  bool is_dead() const { return users == 0; }
  bool is_main() const { return id.kind == PoolKind::kMain; }
  bool spills_whole() const { return id.kind == PoolKind::kRamSpill || id.kind == PoolKind::kDriverSpill; }
  bool is_empty() const { return heap.pages().empty() && segment_bytes() == 0; }
  Bytes segment_bytes() const { return segments ? segments->totals().bytes : 0; }
  // These say whether the pool could give memory back: any at all, VRAM, or RAM.
  bool has_cache() const { return heap.has_cache() || (segments && segments->totals().unused > 0); }
  bool has_spare_vram() const { return !spills_whole() && (segments ? has_cache() : heap.has_spare_vram()); }
  bool has_spare_ram() const { return spills_whole() ? has_cache() : heap.has_spare_ram(); }
  PoolStats stats() const;

  std::optional<Extent> allocate_at(Arena& arena, Range range);
  void free(const Block& block);

  Away away(const Block& block) const;
  BlockInfo info_of(const Block& block, BlockInfo::State state) const;
  void list_free(std::vector<BlockInfo>& pieces) const;
  // Lists the pages by address. A slab counts as used.
  void list_pages(std::vector<PageUse>& uses) const;
  void validate(const std::vector<Extent>& extents) const;

  const PoolId id;
  Heap heap;
  std::optional<Segments> segments;
  int users = 0;
  int warmups = 0;
  std::size_t references = 0;  // Blocks, loans, and calls that have let go of the lock.
  bool is_fallback = false;    // It serves the main pool's requests in a shortage (`use_on_oom`).
  Stat reserved;
  PoolStats counted;  // This is the pool's part in `Pools::private_stats`.
};

}  // namespace mmgp
