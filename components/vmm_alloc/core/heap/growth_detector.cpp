#include "components/vmm_alloc/core/heap/growth_detector.h"

namespace mmgp {
namespace {

constexpr unsigned kStepsOfGrowth = 3;
constexpr Bytes kSmallestRatioToStep = 16;
// Rounding to the alignment makes equal steps differ.
constexpr Bytes kStepTolerance = 512;

}  // namespace

bool GrowthDetector::is_growing(Bytes size) {
  Recent fresh{size, 0, 0, ++clock_};
  Recent* oldest = recent_.data();
  for (Recent& other : recent_) {
    if (other.size == size) {
      other.last_seen = clock_;
      return other.steps >= kStepsOfGrowth;
    }
    if (other.last_seen < oldest->last_seen) oldest = &other;
    const Bytes step = excess(size, other.size);
    if (step == 0 || step > size / kSmallestRatioToStep) continue;
    const bool continues = step <= other.step + kStepTolerance && other.step <= step + kStepTolerance;
    const unsigned steps = continues ? std::min(other.steps + 1, kStepsOfGrowth) : 1;
    if (steps > fresh.steps || (steps == fresh.steps && step < fresh.step)) fresh = {size, step, steps, clock_};
  }
  *oldest = fresh;
  return fresh.steps >= kStepsOfGrowth;
}

}  // namespace mmgp
