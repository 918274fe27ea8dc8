// Places blocks, and keeps the pages of freed ones. Blocks are whole ordinary pages, and neighbours share huge ones.
#pragma once

#include <optional>

#include "components/ram_alloc/core/address_space.h"

namespace mmgp::ram {

class Heap {
 public:
  struct Placed {
    Range range;
    Bytes moved = 0;  // This many bytes of cached pages came from other addresses.
    Bytes fresh = 0;  // The system has yet to supply this many bytes of the block.
  };

  explicit Heap(System& system) : space_(system) {}

  // Returns nullopt if the system refuses. With `whole_huge_pages`, the rest of a new huge page joins the cache.
  std::optional<Placed> allocate(Bytes size, bool whole_huge_pages);
  void free(Range block);
  // Shrinks the cache to `most` bytes, or as far as the system allows. Returns the number of bytes released.
  Bytes trim(Bytes most);

  Bytes cached() const { return cached_.total(); }
  Bytes committed() const { return space_.committed(); }
  void validate() const;

 private:
  std::optional<Range> choose_site(Bytes size);
  bool move_cached_pages(Range gap, Placed& placed, FreeRuns& site);
  Range cached_huge_pages() const;
  Range choose_victim(Bytes most) const;
  bool give_back(Range range);

  AddressSpace space_;
  FreeRuns cached_;
  FreeRuns vacant_;  // These addresses hold no block: they are cached or not committed.
};

}  // namespace mmgp::ram
