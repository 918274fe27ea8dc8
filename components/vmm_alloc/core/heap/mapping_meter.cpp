#include "components/vmm_alloc/core/heap/mapping_meter.h"

#include "components/vmm_alloc/core/common/policy.h"

namespace mmgp {
namespace {

constexpr std::int64_t kMillisecond = 1'000'000;
constexpr std::int64_t kMapping = 26'000;
constexpr std::uint64_t kLifeOfAPage = 70'000;  // Creating, mapping, unmapping and releasing it.

constexpr std::uint64_t kShareOfDriver = 8;  // Views may take an eighth of the job's time, and so may refills.
constexpr Bytes kHeldForEachStranded = 8;
constexpr std::int64_t kMostDebt = 6 * kMillisecond;
constexpr std::int64_t kMostCredit = 250 * kMillisecond;
constexpr double kOverrunThatDoubles = 60 * kMillisecond;

}  // namespace

void MappingMeter::note_mappings(std::size_t count) {
  settle();
  const Nanoseconds cost = static_cast<Nanoseconds>(count) * kMapping;
  debt_ += cost;
  if (debt_ > kMostDebt || overrun_ > 0) overrun_ += cost;
  debt_ = std::min(debt_, kMostDebt);
}

void MappingMeter::note_emptying(Bytes released, Bytes held, Bytes stranded) {
  if (released == 0) return;
  const std::uint64_t job = job_ - std::exchange(job_when_emptied_, job_);
  const bool is_early = released / Policy::kOrdinaryPage * kLifeOfAPage > job / kShareOfDriver;
  early_emptyings_ = is_early && stranded <= held / kHeldForEachStranded ? early_emptyings_ + 1 : 0;
  held_before_emptying_ = held;
  if (model_) model_->empty_cache();
}

Bytes MappingMeter::most_to_hold(Bytes in_use, Bytes peak) {
  if (overrun_ == 0) return 0;
  if (!model_) model_.emplace(in_use);
  const double share = static_cast<double>(overrun_) / kOverrunThatDoubles;
  return std::min(model_->held(),
                  peak + static_cast<Bytes>(std::min(share, 8.0) * static_cast<double>(std::max(peak, 2 * GiB))));
}

void MappingMeter::end_overrun_if_paid() {
  settle();
  if (debt_ > -kMostCredit) return;
  model_.reset();
  overrun_ = 0;
}

void MappingMeter::settle() {
  const std::uint64_t earned = (job_ - std::exchange(job_when_settled_, job_)) / kShareOfDriver;
  debt_ = std::max(debt_ - static_cast<Nanoseconds>(earned), -kMostCredit);
}

}  // namespace mmgp
