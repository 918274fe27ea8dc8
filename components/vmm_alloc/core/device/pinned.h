// The application's pinned RAM.
#pragma once

#include "components/base/mutex.h"
#include "components/vmm_alloc/core/device/allocator.h"
#include "components/vmm_alloc/core/host/pinned_block.h"

namespace mmgp {

class Pinned {
 public:
  explicit Pinned(Allocator& allocator) : allocator_(allocator) {}
  ~Pinned();
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;

  const PinnedBlock& pin(int device, const std::string& owner, Bytes size);
  // Nobody says which streams use a block, so it goes after a wait for all devices. If a capture forbids that, or the
  // caller does, it goes at a later call.
  void unpin(Address on_host, bool may_wait);
  void collect();

 private:
  Allocator& allocator_;
  Mutex mutex_;
  std::map<Address, std::unique_ptr<PinnedBlock>> live_ MMGP_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<PinnedBlock>> retired_ MMGP_GUARDED_BY(mutex_);
};

}  // namespace mmgp
