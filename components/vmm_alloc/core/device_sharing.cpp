// A device's part in sharing blocks between processes.
#include "components/vmm_alloc/core/device.h"

namespace mmgp {

std::uint64_t Device::mark_shared(Address address, std::uint64_t secret) {
  const std::lock_guard lock(mutex_);
  Block& block = find(address);
  if (block.pool->heap.pages().asleep()) throw std::runtime_error("a tensor in a sleeping region cannot be shared");
  secret = exports_.add(block, block.pool->heap.pages(), secret);
  block.shared = true;
  return secret;
}

Address Device::open_import(const ForeignBlock& block) {
  const std::lock_guard lock(mutex_);
  return imports_.add(block);
}

void Device::close_import(Address address) {
  const std::lock_guard lock(mutex_);
  imports_.retire(address);
  synchronize();
}

}  // namespace mmgp
