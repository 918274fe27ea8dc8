#include "components/vmm_alloc/core/vm/address_space.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

constexpr Bytes kLargestStep = 1024 * GiB;
constexpr Bytes kLeastRationedStep = 256 * MiB;

}  // namespace

// The range is empty if the reservation has been released, or is being replaced.
Range AddressSpace::Reservation::range() const {
  const Address last = end;
  const Address first = begin;
  return last != Address{} && last == end ? Range{first, last} : Range{};
}

AddressSpace::~AddressSpace() {
  for (std::size_t i = 0; i < count_; ++i) {
    if (const Range range = reservations_[i].range(); !range.empty()) driver_.free_addresses(device_, range);
  }
}

Address AddressSpace::find_gap(Bytes size) {
  for (;;) {
    if (const auto gap = gaps_.best_fit(size)) return gap->range.begin;
    reserve(size);
  }
}

void AddressSpace::release_unused() {
  for (std::size_t i = 0; is_rationed_ && i < count_; ++i) {
    const Range whole = reservations_[i].range();
    if (whole.empty() || !gaps_.contains({whole.begin, whole.end - granule_})) continue;
    reservations_[i].end = Address{};  // This comes first, because another device may get these addresses at once.
    if (driver_.free_addresses(device_, whole) != Status::kOk) {
      reservations_[i].end = whole.end;
      continue;
    }
    gaps_.take({whole.begin, whole.end - granule_});
    reserved_ -= whole.size();
  }
}

bool AddressSpace::contains(Address address) const {
  const Reservation* end = reservations_.data() + count_.load(std::memory_order_acquire);
  return std::any_of(reservations_.data(), end,
                     [&](const Reservation& each) { return each.range().contains(address); });
}

void AddressSpace::reserve(Bytes at_least) {
  is_rationed_ = driver_.rations_addresses();
  release_unused();
  std::size_t slot = 0;
  while (slot < count_ && !reservations_[slot].range().empty()) ++slot;
  // The last granule of a reservation stays unused, so that no run or driver call ever spans two that touch.
  const Bytes least = round_up(at_least, granule_) + granule_;
  const Bytes step = is_rationed_ ? round_up(std::max(kLeastRationedStep, reserved_ / 4), granule_) : step_;
  Bytes size = std::max(step, least);
  Address begin{};
  Status status = Status::kOutOfMemory;
  while (slot < reservations_.size()) {
    status = driver_.reserve_addresses(device_, size, &begin);
    if (status == Status::kOk || size == least) break;
    size = std::max(round_up(size / 2, granule_), least);
  }
  check(driver_, status, "reserve addresses");
  reservations_[slot].begin = begin;
  reservations_[slot].end = begin + size;
  count_.store(std::max(count_.load(), slot + 1), std::memory_order_release);
  gaps_.add(Range::of(begin, size - granule_));
  reserved_ += size;
  step_ = std::min(2 * size, kLargestStep);
}

}  // namespace mmgp
