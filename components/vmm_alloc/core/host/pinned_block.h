// RAM of an exact size, on huge pages where the system has them, that every GPU can reach.
#pragma once

#include "components/vmm_alloc/core/host/pinned_budget.h"
#include "components/vmm_alloc/driver/os.h"

namespace mmgp {

// Whoever destroys one must know that no queued work uses it.
class PinnedBlock {
 public:
  // Throws RamShort or DriverError.
  PinnedBlock(Driver& driver, int device, PinnedBudget& ram, const std::string& owner, Bytes size,
              os::InChild child = os::InChild::kAbsent);
  ~PinnedBlock();
  PinnedBlock(const PinnedBlock&) = delete;
  PinnedBlock& operator=(const PinnedBlock&) = delete;

  Address on_host() const { return range_.begin; }
  Address on_device() const { return on_device_; }

 private:
  void touch(const PinnedBudget& ram);

  Driver& driver_;
  const int device_;
  PinnedBudget::Claim claim_;
  Range range_;
  Address on_device_{};
};

}  // namespace mmgp
