#include "components/vmm_alloc/core/device/pinned.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

Pinned::~Pinned() {
  if (live_.empty() && retired_.empty()) return;
  for (const int device : allocator_.driver().started_devices()) allocator_.driver().synchronize(device);
}

const PinnedBlock& Pinned::pin(int device, const std::string& owner, Bytes size) {
  if (size == 0 || size > kLargestRequest) {
    throw std::invalid_argument("Cannot pin " + std::to_string(size) + " bytes: the size must be from 1 to 2^60.");
  }
  const auto make = [&] {
    return std::make_unique<PinnedBlock>(allocator_.driver(), device, allocator_.ram(), owner, size);
  };
  std::unique_ptr<PinnedBlock> block;
  try {
    block = make();
  } catch (const RamShort&) {
    allocator_.release_spare_ram();
    block = make();
  }
  const Lock lock(mutex_);
  const Address address = block->on_host();
  return *(live_[address] = std::move(block));
}

void Pinned::unpin(Address on_host, bool may_wait) {
  {
    const Lock lock(mutex_);
    auto found = live_.extract(on_host);
    if (!found) throw std::invalid_argument("no pinned block starts at this address");
    retired_.push_back(std::move(found.mapped()));
  }
  if (may_wait) collect();
}

void Pinned::collect() {
  Lock lock(mutex_);
  auto batch = std::exchange(retired_, {});
  lock.unlock();
  if (batch.empty() || allocator_.wait_for_all()) return;
  lock.lock();
  for (auto& block : batch) retired_.push_back(std::move(block));
}

}  // namespace mmgp
