// The pages of the blocks that other processes may open.
//
// It has its own lock. The device's is held across synchronisations, and those may wait for the very process that asks.
#pragma once

#include <map>
#include <vector>

#include "components/base/mutex.h"
#include "components/vmm_alloc/core/pool/block.h"
#include "components/vmm_alloc/driver/channel.h"

namespace mmgp {

class Exports {
 public:
  struct Page {
    os::File file;
    Bytes size;
    Bytes offset;
  };

  Exports(Driver& driver, int device) : driver_(driver), device_(device) {}

  // Returns the block's secret, which is `secret` unless it has one already. Its pages stay until `remove`.
  std::uint64_t add(const Block& block, const Pages& pages, std::uint64_t secret);
  void remove(Address address);
  // The page that holds the block's byte at `offset`, and where in it that is.
  Page page_of(Address address, std::uint64_t secret, Bytes offset);

 private:
  struct Entry {
    std::uint64_t secret = 0;
    Bytes lead = 0;  // Where the block starts in its first page.
    std::vector<const PhysicalPage*> pages;
  };

  Page export_page(const Entry& entry, Bytes offset);

  Driver& driver_;
  const int device_;
  Mutex mutex_;
  std::map<Address, Entry> entries_ MMGP_GUARDED_BY(mutex_);
};

}  // namespace mmgp
