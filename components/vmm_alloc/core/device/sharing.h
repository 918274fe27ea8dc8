// Blocks for other processes.
//
// A block in pages is named by a ticket. Its holder asks the owner for the pages, one open file at a time, and maps
// them side by side. So nothing moves, pages may differ in size, and neither side keeps a file open.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "components/base/mutex.h"
#include "components/vmm_alloc/core/device/allocator.h"
#include "components/vmm_alloc/driver/channel.h"

namespace mmgp {

class Sharing {
 public:
  struct Share {
    std::string handle;  // In the form of PyTorch's own for a block in a segment, and otherwise a ticket.
    Bytes offset = 0;    // Of the block in what the handle opens.
  };

  explicit Sharing(Allocator& allocator) : allocator_(allocator) {}

  // The caller keeps the block alive for as long as others use it. The same block always gets the same handle.
  Share share(Address address);

  static bool is_ticket(std::string_view handle);
  // Gives the block's address on one of this process's devices, until `SharedBlocks::close_import`.
  Address open(int device, std::string_view ticket);

 private:
  std::uint64_t start_serving();
  void serve(const os::Channel& channel);

  Allocator& allocator_;
  Mutex mutex_;
  std::uint64_t server_ MMGP_GUARDED_BY(mutex_) = 0;
  std::optional<os::Listener> listener_ MMGP_GUARDED_BY(mutex_);
};

}  // namespace mmgp
