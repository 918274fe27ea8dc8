// Regions are pools that can give up their VRAM and get it back, while their tensors keep their addresses.
#pragma once

#include "components/vmm_alloc/core/pressure/reclaimer.h"

namespace mmgp {

class Regions {
 public:
  Regions(DeviceState& state, Lending& lending, Reclaimer& reclaimer)
      : state_(state), lending_(lending), reclaimer_(reclaimer) {}

  // Each of these two returns the VRAM that has changed hands. No thread may launch work on the region meanwhile. If
  // one throws, the region is as it was.
  Bytes sleep(PoolId region, bool keep);
  Bytes wake(PoolId region);
  // Throws what `sleep` would, as far as that can be known. It returns whether the region exists here and is awake.
  bool prepare_sleep(PoolId region);

 private:
  void require_movable(const Pool* pool);

  DeviceState& state_;
  Lending& lending_;
  Reclaimer& reclaimer_;
};

}  // namespace mmgp
