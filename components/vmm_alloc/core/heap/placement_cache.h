// Remembers where a request went the last time that the same blocks were live.
//
// Best fit alone drifts, because new pages and views change its choices, and each new layout costs new views. With this
// cache, a pass of a loop that starts as the previous one did repeats it exactly. An entry is only a hint: the
// caller checks that the place is free.
#pragma once

#include <cstdint>
#include <vector>

#include "components/base/units.h"

namespace mmgp {

class PlacementCache {
 public:
  // Stands for a set of blocks: the exclusive or of their signatures.
  using Signature = std::uint64_t;

  static Signature signature(Range block) { return mix(mix(raw(block.begin)) + block.size()); }

  // Returns the remembered address, or 0, for the caller to overwrite. The reference stays valid until the next call.
  Address& recall(Signature live, Bytes size);
  void clear() { *this = {}; }

 private:
  struct Entry {
    std::uint64_t key = 0;
    Address address{};
  };

  static std::uint64_t mix(std::uint64_t bits) {
    bits = (bits ^ (bits >> 31)) * 0x9E3779B97F4A7C15;
    bits = (bits ^ (bits >> 29)) * 0xD6E8FEB86659FD93;
    return bits ^ (bits >> 32);
  }
  Entry& entry_for(std::uint64_t key);
  void make_room();

  std::vector<Entry> entries_;
  std::size_t used_ = 0;
};

}  // namespace mmgp
