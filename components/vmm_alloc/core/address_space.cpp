#include "components/vmm_alloc/core/address_space.h"

#include "components/vmm_alloc/core/errors.h"

namespace mmgp {
namespace {

constexpr Bytes kLargestStep = 1024 * GiB;

}  // namespace

AddressSpace::~AddressSpace() {
  for (std::size_t i = 0; i < count_; ++i) driver_.free_addresses(device_, reservations_[i]);
}

Address AddressSpace::find_gap(Bytes size) {
  for (;;) {
    if (const auto gap = gaps_.best_fit(size)) return gap->range.begin;
    reserve(size);
  }
}

bool AddressSpace::contains(Address address) const {
  const Range* end = reservations_.data() + count_.load(std::memory_order_acquire);
  return std::any_of(reservations_.data(), end, [&](Range range) { return range.contains(address); });
}

void AddressSpace::reserve(Bytes at_least) {
  // The last granule of a reservation stays unused, so that no run or driver call ever spans two that touch.
  const Bytes least = round_up(at_least, granule_) + granule_;
  Bytes size = std::max(step_, least);
  Address begin{};
  Status status = Status::kOutOfMemory;
  while (count_ < reservations_.size()) {
    status = driver_.reserve_addresses(device_, size, &begin);
    if (status == Status::kOk || size == least) break;
    size = std::max(round_up(size / 2, granule_), least);
  }
  check(driver_, status, "reserve addresses");
  reservations_[count_] = Range::of(begin, size);
  count_.fetch_add(1, std::memory_order_release);
  gaps_.add(Range::of(begin, size - granule_));
  step_ = std::min(2 * size, kLargestStep);
}

}  // namespace mmgp
