// One device's statistics.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace mmgp {

struct Stat {
  std::uint64_t current = 0;
  std::uint64_t peak = 0;
  std::uint64_t added = 0;
  std::uint64_t removed = 0;

  void add(std::uint64_t amount) {
    current += amount;
    added += amount;
    peak = std::max(peak, current);
  }
  void remove(std::uint64_t amount) {
    current -= amount;
    removed += amount;
  }
  // This has no branch, because whether a level rises or falls is unpredictable, and it runs on the cached path.
  void set(std::uint64_t level) {
    const std::uint64_t higher = std::max(level, current);
    added += higher - current;
    removed += higher - level;
    current = level;
    peak = std::max(peak, level);
  }
};

// A total, and its two parts: the small blocks, which lie in slabs, and the large ones.
struct SplitStat {
  Stat all;
  Stat small;
  Stat large;

  void add(bool is_small, std::uint64_t amount) {
    all.add(amount);
    (is_small ? small : large).add(amount);
  }
  void remove(bool is_small, std::uint64_t amount) {
    all.remove(amount);
    (is_small ? small : large).remove(amount);
  }
  // Notes that one contribution to the large part has changed its size.
  void resize_part(std::uint64_t from, std::uint64_t to) {
    to > from ? add(false, to - from) : remove(false, from - to);
  }
  void set(std::uint64_t in_small, std::uint64_t in_large) {
    if (in_small == small.current && in_large == large.current) return;
    all.set(in_small + in_large);
    small.set(in_small);
    large.set(in_large);
  }
};

// What the allocator that was in place before this one still holds.
struct Inherited {
  std::uint64_t blocks = 0;
  std::uint64_t allocated = 0;
  std::uint64_t requested = 0;
  std::uint64_t segments = 0;
  std::uint64_t reserved = 0;
  std::uint64_t peak_allocated = 0;  // These two only ever raise the device's own peaks.
  std::uint64_t peak_reserved = 0;
};

// The tensors that the pager keeps in RAM. They have no block, but count as allocated and as spilled.
struct PagedOut {
  std::uint64_t blocks = 0;
  std::uint64_t allocated = 0;
};

struct Counters {
  SplitStat blocks;
  SplitStat allocated_bytes;
  // "Active" also covers freed blocks that wait for other streams.
  SplitStat active_blocks;
  SplitStat active_bytes;
  SplitStat requested_bytes;  // The active blocks' sizes before rounding.
  SplitStat segments;         // Each slab and each page counts as a segment.
  SplitStat reserved_bytes;
  // Stranded bytes are free, but lie in a slab or page that is partly in use.
  SplitStat stranded_runs;
  SplitStat stranded_bytes;
  Stat spilled;         // Active bytes in pinned RAM.
  Stat spill_reserved;  // What is held outside the VRAM for spilled blocks, in use or not.

  struct Events {
    std::uint64_t recoveries = 0;
    std::uint64_t failures = 0;
    std::uint64_t synchronizations = 0;
    std::uint64_t pages_created = 0;
    std::uint64_t pages_released = 0;
  } events;

  std::uint64_t peak_since_mark = 0;
  std::uint64_t driver_spilled = 0;
  std::uint64_t asleep = 0;
  std::uint64_t small_cached = 0;
  std::uint64_t free_runs = 0;
  std::uint64_t views = 0;
  std::uint64_t retired_views = 0;
  std::uint64_t pools = 0;
  std::uint64_t mappings = 0;
  std::uint64_t mappings_made = 0;
  std::uint64_t driver_calls = 0;  // This counts the calls for all devices.

  template <class Visit>
  void for_each_stat(Visit visit) {
    visit(spilled);
    for (SplitStat* split : {&blocks, &allocated_bytes, &active_blocks, &active_bytes, &requested_bytes, &segments,
                             &reserved_bytes, &stranded_runs, &stranded_bytes}) {
      for (Stat* stat : {&split->all, &split->small, &split->large}) visit(*stat);
    }
  }
};

}  // namespace mmgp
