#include "components/vmm_alloc/paging/forecast/loop_finder.h"

#include <cmath>
#include <tuple>

namespace mmgp::paging {
namespace {

constexpr Tick kShortestPeriod = 4;
constexpr Tick kDriftAllowed = 48;  // One round of a loop may have a few operators that another lacks.
constexpr std::size_t kMostCandidates = 64;
constexpr double kWeightOfOlderSighting = 0.85;
constexpr double kWeightOfNewStep = 0.1;
constexpr double kConfidenceAfterAChange = 0.8;
constexpr float kUnlikeMagnitude = 3;  // A prompt and a generated token run the same operators, but are no repeats.
constexpr double kBonusForAnAdjustment = 0.25;
constexpr unsigned kFailuresForEachSkip = 16;
constexpr unsigned kLongestPause = 15;

Tick ticks_apart(Tick one, Tick other) { return one > other ? one - other : other - one; }

}  // namespace

bool LoopFinder::follow(const History::Step& step, const Pattern* anchor) {
  bool is_repeat = repeats(step);
  if (anchor) {
    sightings_[sightings_made_++ % sightings_.size()] = {anchor, {step.tick, step.op, step.magnitude}};
    const bool is_foreseen = is_repeat && std::abs(history_[cursor_].magnitude - step.magnitude) < kUnlikeMagnitude &&
                             (anchor->born + period_ >= step.tick || history_.entry_of(cursor_, anchor->serial));
    if (is_foreseen) {
      failures_ = 0;
    } else if (skipped_++ >= std::min(failures_ / kFailuresForEachSkip, kLongestPause)) {
      search(step, *anchor);
      is_repeat = repeats(step);
    }
  }
  confidence_ += kWeightOfNewStep * ((is_repeat ? 1 : 0) - confidence_);
  return is_repeat;
}

void LoopFinder::forget(const Pattern& storage) {
  for (Sighting& each : sightings_) {
    if (each.anchor == &storage) each.anchor = nullptr;
  }
}

bool LoopFinder::repeats(const History::Step& step) {
  if (period_ == 0) return false;
  const Tick then = step.tick - period_;
  cursor_ = std::max(cursor_, history_.begin());
  while (cursor_ < history_.end() && history_[cursor_].tick < then) ++cursor_;
  return cursor_ < history_.end() && history_[cursor_].tick == then && history_[cursor_].op == step.op;
}

void LoopFinder::search(const History::Step& step, const Pattern& anchor) {
  Tick best = period_;
  double best_score = -1;
  std::size_t tried = 0;
  for (auto use = anchor.uses.rbegin(); use != anchor.uses.rend() && tried < kMostCandidates; ++use) {
    const Tick period = step.tick - use->tick;
    if (use->tick < history_[history_.begin()].tick) break;
    if (use->op != step.op || period < kShortestPeriod || period == period_) continue;
    if (tried++ == 0) best_score = period_ == 0 ? 0 : score_of(period_);
    const bool is_adjustment = ticks_apart(period, period_) <= kDriftAllowed && period > 4 * kDriftAllowed;
    const double score = score_of(period) + (is_adjustment ? kBonusForAnAdjustment : 0);
    if (score > best_score) std::tie(best, best_score) = std::pair(period, score);
  }
  if (tried == 0) return;
  skipped_ = 0;
  failures_ = best == period_ ? failures_ + 1 : 0;
  if (best == period_) return;
  period_ = best;
  cursor_ = history_.first_from(step.tick - best);
  confidence_ = kConfidenceAfterAChange;
  ++changes_;
}

double LoopFinder::score_of(Tick period) const {
  double score = 0;
  double weight = 1;
  for (std::size_t age = 0; age < std::min(sightings_made_, sightings_.size()); ++age) {
    score += weight * vote_of(sightings_[(sightings_made_ - 1 - age) % sightings_.size()], period);
    weight *= kWeightOfOlderSighting;
  }
  return score;
}

double LoopFinder::vote_of(const Sighting& sighting, Tick period) const {
  if (!sighting.anchor || sighting.use.tick <= period) return 0;
  const Tick then = sighting.use.tick - period;
  const auto vote = [&](float magnitude) {
    return 2 - std::min(std::abs(magnitude - sighting.use.magnitude) / kUnlikeMagnitude, 1.0F);
  };
  if (sighting.anchor->born > then) {  // Its counterpart was there instead.
    const History::Index step = history_.first_from(then);
    const bool fits = step < history_.end() && history_[step].tick == then && history_[step].op == sighting.use.op;
    return fits ? vote(history_[step].magnitude) : 0;
  }
  const Tick drift = std::min(kDriftAllowed, period / 8);
  const auto& uses = sighting.anchor->uses;
  auto use = std::partition_point(uses.begin(), uses.end(), [&](const auto& each) { return each.tick + drift < then; });
  for (; use != uses.end() && use->tick <= then + drift; ++use) {
    if (use->op == sighting.use.op) return vote(use->magnitude);
  }
  return 0;
}

}  // namespace mmgp::paging
