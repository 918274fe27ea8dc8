#include "components/vmm_alloc/paging/forecast/costs.h"

#include <cmath>

namespace mmgp::paging {
namespace {

// Both are on the fast side. An estimate that is too short only makes copies start early.
constexpr double kUsualSecondsAByte = 1 / 1.5e12;
constexpr double kSecondsToLaunch = 10e-6;
// An operator's first run may load or compile its kernel.
constexpr double kMostAtFirst = 30;
constexpr double kMostGrowth = 2;
constexpr std::uint64_t kTimedAtFirst = 4;
constexpr std::uint64_t kOneTimedIn = 64;
constexpr Bytes kSmallestTimedCopy = 4 * MiB;
constexpr double kWeightOfNewTime = 0.3;

bool is_due_for_timing(std::uint64_t& seen) {
  ++seen;
  return seen <= kTimedAtFirst || seen % kOneTimedIn == 0;
}

}  // namespace

Costs::Kind Costs::kind_of(std::uint32_t op, Bytes inputs) {
  return Kind{op} << 8 | static_cast<Kind>(std::ilogb(static_cast<double>(inputs + 1)));
}

double Costs::seconds_of(Kind kind, Bytes touched, std::uint64_t skipped) const {
  const auto found = rates_.find(kind);
  const bool is_known = found != rates_.end() && found->second.seconds_a_byte > 0;
  const double on_gpu = static_cast<double>(touched) * (is_known ? found->second.seconds_a_byte : kUsualSecondsAByte);
  return std::max(on_gpu, kSecondsToLaunch * static_cast<double>(skipped + 1));
}

bool Costs::should_time(Kind kind) { return is_due_for_timing(rates_[kind].seen); }

bool Costs::should_time_copy(Bytes size) { return size >= kSmallestTimedCopy && is_due_for_timing(copies_seen_); }

void Costs::note_operator(Kind kind, Bytes touched, double seconds) {
  double& rate = rates_[kind].seconds_a_byte;
  const double measured = seconds / static_cast<double>(touched);
  rate = std::min(measured, rate > 0 ? kMostGrowth * rate : kMostAtFirst * kUsualSecondsAByte);
}

void Costs::note_copy(Bytes size, double seconds) {
  if (seconds <= 0) return;
  bus_rate_ += (has_timed_a_copy_ ? kWeightOfNewTime : 1) * (static_cast<double>(size) / seconds - bus_rate_);
  has_timed_a_copy_ = true;
}

}  // namespace mmgp::paging
