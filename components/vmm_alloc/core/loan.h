// A live block's bytes, lent to a heap as scratch once a graph has consumed them.
//
// Their pages get a second home in that heap, where they are placed like any others. They are free only while the loan
// is open: from the point in a warm-up or a capture at which the block is dead, to the end of that pass.
#pragma once

#include <vector>

#include "components/vmm_alloc/core/views.h"

namespace mmgp {

struct Loan {
  // Bytes that are in no block and no arena.
  struct Withheld {
    Range range;
    Fence last_use;
  };

  Address lender{};
  Range pages;
  Range bytes;  // The rest of the first and the last page is other blocks', and is never free here.
  bool open = false;
  std::vector<Withheld> withheld;

  bool is_unused() const {
    Bytes total = 0;
    for (const Withheld& each : withheld) total += each.range.size();
    return !open && total == bytes.size();
  }
  bool touches(const Place& place) const {
    bool found = false;
    place.for_each_home([&](Range home) { found = found || home.overlaps(bytes); });
    return found;
  }
  template <class Visit>
  void for_each_margin(Visit visit) const {
    for (const Range margin : {Range{pages.begin, bytes.begin}, Range{bytes.end, pages.end}}) {
      if (!margin.empty()) visit(margin);
    }
  }
};

}  // namespace mmgp
