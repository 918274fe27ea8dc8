// Learns which blocks to put in RAM ahead of a shortage.
//
// Spilling only what is missing sends a job's every temporary through RAM for as long as it is over capacity, and those
// are its busiest tensors. A block that lives through all of that could have made room for each of them at once. So
// when one has, the next block that is asked for in the same way goes to RAM instead.
#pragma once

#include <array>
#include <deque>
#include <unordered_map>

#include "components/vmm_alloc/core/heap/placement_cache.h"

namespace mmgp {

// It sees large blocks only, and time is their count. "Demand" is the bytes in use, in VRAM or not.
class LifetimePredictor {
 public:
  struct Birth {
    PlacementCache::Signature kind = 0;  // This is 0 for a block from which nothing is learned.
    std::uint64_t time = 0;
    Bytes overflow = 0;
  };

  // Predicts the demand that the next block of this size will live through, from the last block of its kind. It returns
  // 0 if spilling that block would not have helped.
  Bytes demand_ahead(Bytes size) const;
  Birth note_allocation(Bytes size, Bytes demand);
  void note_free(const Birth& birth);
  // Until this is known, there is no shortage to learn from.
  void set_capacity(Bytes capacity) { capacity_ = capacity; }
  void forget();

 private:
  struct Point {
    std::uint64_t time;
    Bytes demand;
  };

  PlacementCache::Signature kind_of(Bytes size) const;

  std::uint64_t now_ = 0;
  std::uint64_t last_free_ = 0;
  std::deque<std::uint64_t> rows_;  // Where long rows of allocations with no free began.
  std::array<Bytes, 2> last_sizes_{};
  Bytes capacity_ = ~Bytes{0};
  Bytes overflow_ = 0;       // What spilling only the shortfall would have put in RAM so far.
  std::deque<Point> peaks_;  // Each is the highest from its time on.
  std::unordered_map<PlacementCache::Signature, Point> predictions_;
  std::unordered_map<PlacementCache::Signature, std::uint64_t> last_misses_;
};

}  // namespace mmgp
