// Predicts a job's first round, which repeats nothing.
//
// Storages that lay idle side by side tend to come back side by side: weights in the order in which they were loaded,
// and saved activations in the reverse of the forward pass. A *sweep* is such a run through an earlier stretch of the
// job.
#pragma once

#include <optional>

#include "components/vmm_alloc/paging/forecast/pattern.h"

namespace mmgp::paging {

class Sweep {
 public:
  // Notes a use that nothing foresaw, of a storage that has been idle since `last_use`.
  void note_surprise(Tick last_use, Tick now);
  // Returns when the sweep will come to a storage, if one is under way.
  std::optional<Tick> arrival_at(Tick last_use, Tick now) const;
  // Counts the sweeps that have begun.
  std::uint64_t count() const { return count_; }

 private:
  struct Surprise {
    Tick last_use = 0;
    Tick tick = 0;
  };

  bool is_under_way(Tick now) const;

  Surprise latest_;
  Surprise stray_;  // The latest surprise that was not near the sweep. A second one near it begins another.
  Tick began_ = 0;
  double direction_ = 0;  // This is positive if the sweep moves to later ticks.
  double ticks_taken_ = 1;
  double ticks_covered_ = 1;
  std::uint64_t count_ = 0;
};

}  // namespace mmgp::paging
