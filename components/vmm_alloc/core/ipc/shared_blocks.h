// One device's part in sharing blocks between processes.
#pragma once

#include "components/vmm_alloc/core/ipc/exports.h"
#include "components/vmm_alloc/core/pool/device_state.h"

namespace mmgp {

class SharedBlocks {
 public:
  SharedBlocks(DeviceState& state, Exports& exports) : state_(state), exports_(exports) {}

  // Lets other processes open a block. It returns the block's secret, which is `secret` unless it has one already.
  std::uint64_t mark_shared(Address address, std::uint64_t secret);
  // Maps another process's block, and returns its address here.
  Address open_import(const ForeignBlock& block);
  // Waits for the device and unmaps the block. If a capture forbids the wait, the next synchronisation unmaps it.
  void close_import(Address address);

 private:
  DeviceState& state_;
  Exports& exports_;
};

}  // namespace mmgp
