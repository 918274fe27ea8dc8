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

  // Returns the start of a gap of at least `size`, and reserves more if it must. Gaps that earlier calls found may
  // be gone after it.
  Address find_gap(Bytes size);
  FreeRuns& gaps() { return gaps_; }

  // Whether the process had a limit on its addresses at the last reservation. The steps are small under one.
  bool is_rationed() const { return is_rationed_; }
  // Under a limit on addresses, gives back the reservations in which nothing is mapped.
  void release_unused();

  // This needs no lock, for an address that stays in use during the call.
  bool contains(Address address) const;

 private:
  // A reservation that has been released has the end 0.
  struct Reservation {
    Range range() const;

    std::atomic<Address> begin{};
    std::atomic<Address> end{};
  };

  void reserve(Bytes at_least);

  Driver& driver_;
  const int device_;
  const Bytes granule_;
  Bytes step_;
  Bytes reserved_ = 0;
  bool is_rationed_ = false;
  FreeRuns gaps_;
  std::array<Reservation, 1024> reservations_;
  std::atomic<std::size_t> count_{0};
};

}  // namespace mmgp
