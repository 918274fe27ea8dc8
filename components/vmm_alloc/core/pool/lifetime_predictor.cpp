#include "components/vmm_alloc/core/pool/lifetime_predictor.h"

namespace mmgp {
namespace {

// Weights are the worst tensors to have in RAM. They live longer than this, and come many in a row with no free
// between.
constexpr std::uint64_t kLongestLife = 4096;
constexpr std::uint64_t kMostSinceAFree = 4;
constexpr std::uint64_t kShortestRow = 16;
// How many times its own bytes a block must have been able to keep out of RAM.
constexpr Bytes kLeastGain = 5;

}  // namespace

Bytes LifetimePredictor::demand_ahead(Bytes size) const {
  if (predictions_.empty()) return 0;
  const auto found = predictions_.find(kind_of(size));
  return found != predictions_.end() && now_ - found->second.time < kLongestLife ? found->second.demand : 0;
}

LifetimePredictor::Birth LifetimePredictor::note_allocation(Bytes size, Bytes demand) {
  const Birth birth{kind_of(size), now_++, overflow_};
  last_sizes_ = {size, last_sizes_[0]};
  if (now_ - last_free_ == kShortestRow) {
    rows_.push_back(last_free_);
    while (now_ - rows_.front() > kLongestLife) rows_.pop_front();
  }
  if (demand > capacity_) {
    overflow_ += std::min(size, demand - capacity_);
    while (!peaks_.empty() && peaks_.back().demand <= demand) peaks_.pop_back();
    peaks_.push_back({birth.time, demand});
    while (now_ - peaks_.front().time > kLongestLife) peaks_.pop_front();
  }
  return birth;
}

void LifetimePredictor::note_free(const Birth& birth) {
  last_free_ = now_;
  if (birth.kind == 0 || peaks_.empty()) return;
  const auto row = std::upper_bound(rows_.begin(), rows_.end(), birth.time);
  if (row != rows_.begin() && birth.time - *std::prev(row) < kShortestRow) return;
  const auto peak =
      std::partition_point(peaks_.begin(), peaks_.end(), [&](Point each) { return each.time < birth.time; });
  const Bytes shortfall = peak == peaks_.end() ? 0 : excess(peak->demand, capacity_);
  if (shortfall == 0 || now_ - birth.time >= kLongestLife || overflow_ - birth.overflow < kLeastGain * shortfall) {
    predictions_.erase(birth.kind);
    if (last_misses_.size() >= kLongestLife) last_misses_.clear();
    last_misses_[birth.kind] = now_;
    return;
  }
  // Short-lived blocks are asked for in the same way, and cannot be told from it.
  if (const auto miss = last_misses_.find(birth.kind); miss != last_misses_.end() && miss->second > birth.time) return;
  if (predictions_.size() >= kLongestLife) predictions_.clear();
  predictions_[birth.kind] = {now_, peak->demand};
}

void LifetimePredictor::forget() {
  capacity_ = ~Bytes{0};
  peaks_.clear();
  predictions_.clear();
  last_misses_.clear();
}

PlacementCache::Signature LifetimePredictor::kind_of(Bytes size) const {
  if (now_ - last_free_ >= kMostSinceAFree) return 0;
  PlacementCache::Signature kind = size;
  for (const Bytes earlier : last_sizes_) kind = PlacementCache::signature(Range::of(Address{kind}, earlier));
  return kind;
}

}  // namespace mmgp
