// Seeded loads, and what they cost under the allocator and under a model of a plain caching allocator.
#pragma once

#include <string>

#include "components/vmm_alloc/core/device/allocator.h"

namespace mmgp::testing {

// A job keeps `width` slots. Each step replaces the blocks of some of them, and makes some temporaries.
struct Load {
  enum class Order { kInTurn, kRandom, kAllAtOnce };

  static Load of_seed(std::uint64_t seed);
  std::string describe() const;

  std::uint64_t seed = 0;
  double least = 0;  // Sizes lie between this and `spread` times this, evenly on a logarithmic scale.
  double spread = 1;
  bool repeats = false;  // A slot keeps its size, apart from growth.
  double growth = 0;     // A step adds up to this share to the sizes.
  Order order = Order::kInTurn;
  double survivors = 0;  // This share of the blocks is followed by a smaller one that lives to the end.
  double temporary = 0;  // Each step makes a temporary of up to this share of the live bytes.
  std::size_t width = 1;
  std::size_t steps = 1;
  std::size_t streams = 1;
  std::size_t pools = 0;  // Every other slot is in one of so many private pools.
  std::size_t steps_between_emptyings = 0;
};

struct Cost {
  Bytes peak = 0;
  Bytes at_end = 0;  // What is held after the last `empty_cache`, when only the survivors live.
  double driver_seconds = 0;
};

struct Outcome {
  Cost ours;
  Cost plain;
  Bytes live_peak = 0;
  double job_seconds = 0;  // The time for writing and reading each block once, at 1 TB/s.
};

Outcome play(const Load& load);

}  // namespace mmgp::testing
