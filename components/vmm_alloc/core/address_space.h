// Addresses reserved from the driver, in steps, and the gaps in them where nothing is mapped.
#pragma once

#include <array>
#include <atomic>

#include "components/base/free_runs.h"
#include "components/vmm_alloc/driver/driver.h"

namespace mmgp {

class AddressSpace {
 public:
  AddressSpace(Driver& driver, int device, Bytes granule, Bytes first_step)
      : driver_(driver), device_(device), granule_(granule), step_(round_up(first_step, granule)) {}
  ~AddressSpace();
  AddressSpace(const AddressSpace&) = delete;
  AddressSpace& operator=(const AddressSpace&) = delete;

  // The start of a gap of at least `size`, for which it reserves more if it must.
  Address find_gap(Bytes size);
  FreeRuns& gaps() { return gaps_; }

  // Needs no lock: reservations are only ever added.
  bool contains(Address address) const;

 private:
  void reserve(Bytes at_least);

  Driver& driver_;
  const int device_;
  const Bytes granule_;
  Bytes step_;
  FreeRuns gaps_;
  std::array<Range, 1024> reservations_;
  std::atomic<std::size_t> count_{0};
};

}  // namespace mmgp
