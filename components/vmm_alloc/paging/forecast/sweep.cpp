#include "components/vmm_alloc/paging/forecast/sweep.h"

#include <cmath>

namespace mmgp::paging {
namespace {

constexpr Tick kShortestRest = 48;
constexpr double kLongestStride = 256;
constexpr Tick kLongestSilence = 512;
constexpr double kWeightOfNewStride = 0.15;
constexpr double kPenaltyForBehind = 4;

double stride_between(Tick from, Tick to) { return static_cast<double>(to) - static_cast<double>(from); }

}  // namespace

void Sweep::note_surprise(Tick last_use, Tick now) {
  if (now - last_use < kShortestRest) return;
  const auto is_near = [&](const Surprise& other) {
    return other.tick != 0 && now - other.tick < kLongestSilence &&
           std::abs(stride_between(other.last_use, last_use)) < kLongestStride;
  };
  if (!is_near(latest_)) {
    if (!is_near(stray_) || stray_.tick < latest_.tick) {
      stray_ = {last_use, now};
      return;
    }
    latest_ = stray_;
    began_ = stray_.tick;
    direction_ = 0;
    ++count_;
  }
  const double stride = stride_between(latest_.last_use, last_use);
  direction_ += kWeightOfNewStride * (stride - direction_);
  ticks_taken_ += kWeightOfNewStride * (static_cast<double>(now - latest_.tick) - ticks_taken_);
  ticks_covered_ += kWeightOfNewStride * (std::abs(stride) - ticks_covered_);
  latest_ = {last_use, now};
}

std::optional<Tick> Sweep::arrival_at(Tick last_use, Tick now) const {
  if (!is_under_way(now) || last_use >= began_) return std::nullopt;
  const double stride = stride_between(latest_.last_use, last_use);
  const double ticks = std::abs(stride) * (ticks_taken_ + 1) / (ticks_covered_ + 1);
  return now + 1 + static_cast<Tick>(stride * direction_ < 0 ? kPenaltyForBehind * ticks : ticks);
}

bool Sweep::is_under_way(Tick now) const { return latest_.tick != 0 && now - latest_.tick < kLongestSilence; }

}  // namespace mmgp::paging
