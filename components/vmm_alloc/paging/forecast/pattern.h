// What is known of how one storage is used.
#pragma once

#include <vector>

#include "components/base/units.h"

namespace mmgp::paging {

// The job's own clock. Each operator on the GPU is one tick, whatever its tensors' sizes, so a loop has the same length
// with any shapes.
using Tick = std::uint64_t;

constexpr Tick kNever = Tick{1} << 62;

struct Pattern {
  struct PastUse {
    Tick tick;
    std::uint32_t op;
    float magnitude;  // The binary logarithm of the bytes that the operator touched.
  };

  std::uint64_t serial = 0;
  Bytes size = 0;
  Tick born = 0;
  Tick last_use = 0;
  Tick last_gap = 0;          // The ticks between its last two uses.
  bool is_steady = false;     // Its counterparts have had its size while other sizes changed, as a gradient's do.
  bool is_rewritten = false;  // It has been written after its first few ticks.
  // These are its first and its latest entry in the history, or 0.
  std::uint64_t first_entry = 0;
  std::uint64_t last_entry = 0;
  std::vector<PastUse> uses;  // These leave out its first few ticks, which most storages do not outlive.
  // What became of its counterpart in the last round of the loop: the next use or else the death. 0 is unknown.
  Tick expected = 0;
  bool expects_death = false;
  // If its counterpart was never rewritten, these are when it is expected to be used for the last time, and to die.
  Tick retires_at = 0;
  Tick dies_at = 0;
  // The period of a loop in which each round has another storage in this one's place, as each layer has its own
  // weights.
  Tick replaced_in = 0;
};

struct NextUse {
  Tick due = kNever;
  bool is_worth_a_fetch = false;  // This is not set for a death, or for a mere guess.
};

}  // namespace mmgp::paging
