// The latest steps of a job. A step is an operator that touched a storage which can be paged.
#pragma once

#include "components/vmm_alloc/paging/forecast/pattern.h"

namespace mmgp::paging {

class History {
 public:
  using Index = std::uint64_t;  // Steps are numbered for good, from 0.
  static constexpr Index kStepsInABlock = 16;

  struct Step {
    Tick tick = 0;
    std::uint32_t op = 0;
    float magnitude = 0;
    double clock = 0;  // The estimated seconds of all work up to the step's end.
    Bytes peak = 0;    // The most bytes that were allocated during the step.
    Bytes rest = 0;    // The bytes that were allocated at its end.
    Bytes steady = 0;  // The part of `rest` whose size does not depend on the shapes.
    std::uint64_t first_entry = 0;
  };
  // One storage's part in a step.
  struct Entry {
    std::uint64_t serial = 0;
    std::uint32_t slot = 0;
    std::uint32_t gap : 31;  // The ticks until its next use or its death, or 0 if neither has come.
    std::uint32_t is_last : 1;
    // A storage's first entry gets these two at its death, unless it was written late: the ticks from its birth to its
    // last use, and to its death.
    std::uint32_t working_life;
    std::uint32_t life;
    Bytes size : 63;
    Bytes is_steady : 1;
  };

  Index begin() const { return begin_; }
  Index end() const { return end_; }
  const Step& operator[](Index index) const { return steps_[index % kMostSteps]; }
  // The highest peak of the block of steps that starts at `index`.
  Bytes peak_of_block(Index index) const { return block_peaks_[index % kMostSteps / kStepsInABlock]; }
  // Returns the first step at or after a tick, or `end`.
  Index first_from(Tick tick) const;
  // These two return null if the step has no such entry. `position` is where the entry probably is.
  const Entry* entry_in_slot(Index step, std::uint32_t slot, std::size_t position) const;
  const Entry* entry_of(Index step, std::uint64_t serial) const;

  void add_step(const Step& step);
  // Adds a storage to the latest step.
  void add_entry(Pattern& storage, std::uint32_t slot);
  // Completes the storage's latest entry.
  void note_gap(const Pattern& storage, Tick now, bool has_died);

 private:
  static constexpr Index kMostSteps = Index{1} << 17;
  static constexpr std::uint64_t kMostEntries = std::uint64_t{1} << 19;

  std::uint64_t end_of_entries(Index step) const;

  // These three are rings, which grow as they are first filled.
  std::vector<Step> steps_;
  std::vector<Bytes> block_peaks_;
  std::vector<Entry> entries_{1};
  Index begin_ = 0;
  Index end_ = 0;
  std::uint64_t entries_end_ = 1;
};

}  // namespace mmgp::paging
