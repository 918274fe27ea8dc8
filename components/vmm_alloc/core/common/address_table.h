// A hash table with the values in it, so that the cached path never calls malloc.
#pragma once

#include <utility>
#include <vector>

#include "components/base/units.h"

namespace mmgp {

// A value has `address()`, `is_vacant()` and `vacate()`, and is vacant at first. Adding or removing one moves others.
template <class Value>
class AddressTable {
 public:
  std::size_t size() const { return size_; }

  Value* find(Address address) {
    if (size_ == 0) return nullptr;
    Value& value = slots_[slot_for(address)];
    return value.is_vacant() ? nullptr : &value;
  }

  // Returns the slot for this address, which the caller must fill. A vacant one holds whatever its last user left.
  Value& slot_to_fill(Address address) {
    if (kSlotsPerValue * size_ >= slots_.size()) grow();
    Value& value = slots_[slot_for(address)];
    size_ += value.is_vacant() ? 1 : 0;
    return value;
  }

  // Pulls up the values that had to step over this one, so that no search meets a gap too early.
  void remove(Value& value) {
    auto gap = static_cast<std::size_t>(&value - slots_.data());
    for (std::size_t at = wrap(gap + 1); !slots_[at].is_vacant(); at = wrap(at + 1)) {
      if (wrap(at - first_slot(slots_[at].address())) < wrap(at - gap)) continue;
      slots_[gap] = std::move(slots_[at]);
      gap = at;
    }
    slots_[gap].vacate();
    --size_;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Value& value : slots_) {
      if (!value.is_vacant()) visit(value);
    }
  }

 private:
  static constexpr std::size_t kSlotsPerValue = 3;
  static constexpr std::size_t kFewestSlots = 256;

  std::size_t wrap(std::size_t slot) const { return slot & mask_; }
  std::size_t first_slot(Address address) const { return wrap((raw(address) >> 9) * 0x9E3779B97F4A7C15 >> 32); }

  std::size_t slot_for(Address address) const {
    std::size_t at = first_slot(address);
    while (!slots_[at].is_vacant() && slots_[at].address() != address) at = wrap(at + 1);
    return at;
  }

  void grow() {
    std::vector<Value> old = std::exchange(slots_, std::vector<Value>(std::max(2 * slots_.size(), kFewestSlots)));
    mask_ = slots_.size() - 1;
    for (Value& value : old) {
      if (!value.is_vacant()) slots_[slot_for(value.address())] = std::move(value);
    }
  }

  std::size_t mask_ = 0;
  std::vector<Value> slots_;
  std::size_t size_ = 0;
};

}  // namespace mmgp
