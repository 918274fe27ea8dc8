// Keeps storages from being evicted while somebody tells tensors apart by their addresses.
//
// If an address passed to another storage during such a loop, two weights would be taken for one. Nothing announces the
// loop's end, so that is taken to have come once the job has gone on for a while without asking for another address.
#pragma once

#include "components/vmm_alloc/paging/planner/agenda.h"

namespace mmgp::paging {

class Comparisons {
 public:
  explicit Comparisons(Agenda& agenda) : agenda_(agenda) {}

  void add(Storage& storage) {
    steps_since_asked_ = 0;
    if (std::exchange(storage.is_compared, true)) return;
    if (compared_.empty()) steps_since_first_ = 0;
    compared_.push_back(storage.weak_from_this());
    computed_since_added_ = 0;
  }

  // Notes an operator. Loading and saving only copy, and may go on for any number of steps.
  void note_step(bool computes) {
    ++steps_since_asked_;
    if (compared_.empty() || !computes) return;
    if (++computed_since_added_ >= kComputingThatEndsALoop || ++steps_since_first_ >= kLongestLoop) end();
  }

  // A tensor is about to spill in place, for lack of anything to evict.
  void note_shortage() {
    if (steps_since_asked_ >= kStepsThatEndALoopInAShortage) end();
  }

 private:
  static constexpr std::uint64_t kComputingThatEndsALoop = 16;
  static constexpr std::uint64_t kStepsThatEndALoopInAShortage = 8;
  static constexpr std::uint64_t kLongestLoop = 1 << 14;

  void end() {
    for (const auto& each : std::exchange(compared_, {})) {
      if (const auto storage = each.lock()) {
        storage->is_compared = false;
        agenda_.update(*storage);
      }
    }
  }

  Agenda& agenda_;
  std::vector<std::weak_ptr<Storage>> compared_;
  std::uint64_t steps_since_asked_ = 0;
  std::uint64_t computed_since_added_ = 0;
  std::uint64_t steps_since_first_ = 0;
};

}  // namespace mmgp::paging
