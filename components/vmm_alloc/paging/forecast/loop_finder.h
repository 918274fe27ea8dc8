// Finds the earlier moment of the job that the present one repeats.
//
// The layers of a model run the same operators, so those alone cannot tell where the job is. Long-lived storages can:
// an operator's oldest operand is its *anchor*, and each earlier use of that anchor suggests a period. The period stays
// for as long as it predicts the anchors. So once the job has been round an outer loop, that loop is foreseen too.
#pragma once

#include <array>

#include "components/vmm_alloc/paging/forecast/history.h"

namespace mmgp::paging {

class LoopFinder {
 public:
  explicit LoopFinder(const History& history) : history_(history) {}

  // Follows the job to a step that is not in the history yet. `anchor` may be null. Returns whether the step repeats
  // the one at `cursor`.
  bool follow(const History::Step& step, const Pattern* anchor);
  void forget(const Pattern& storage);

  // Whether most of the recent steps were repeats.
  bool is_in_a_loop() const { return confidence_ > 0.5; }
  Tick period() const { return period_; }
  // The first step that was at or after the present moment, a period ago.
  History::Index cursor() const { return cursor_; }
  // Counts the changes of the period.
  std::uint64_t changes() const { return changes_; }

 private:
  struct Sighting {
    const Pattern* anchor = nullptr;
    Pattern::PastUse use{};
  };

  bool repeats(const History::Step& step);
  void search(const History::Step& step, const Pattern& anchor);
  double score_of(Tick period) const;
  double vote_of(const Sighting& sighting, Tick period) const;

  const History& history_;
  Tick period_ = 0;
  History::Index cursor_ = 0;
  double confidence_ = 0;
  std::uint64_t changes_ = 0;
  std::array<Sighting, 24> sightings_;
  std::size_t sightings_made_ = 0;
  // Searches that find nothing better become rarer, so that a job with no pattern does not pay for them.
  unsigned failures_ = 0;
  unsigned skipped_ = 0;
};

}  // namespace mmgp::paging
