// A live block's bytes, lent to a heap as scratch once a graph has consumed them.
//
// Their pages get a second home in that heap, where they are placed like any others. They are free only while the loan
// is open: from the point in a warm-up or a capture at which the block is dead, to the end of that pass.
#pragma once

#include <optional>
#include <vector>

#include "components/vmm_alloc/core/vm/views.h"

namespace mmgp {

struct Loan {
  // Where bytes were last used: the stream that may reuse them at once, and the device's epoch for any other.
  struct Use {
    Timeline* stream;
    Epoch epoch;
  };
  // Bytes that are in no block and no arena.
  struct Quarantined {
    Range range;
    Use last_use;
    bool is_returned = false;
  };
  // A lender that was this heap's own block has been freed. Each byte is passed on to its first home once no block
  // has it here.
  struct FreedLender {
    Use freed;
    std::vector<Range> homes;  // The lender's home ranges, in order.
    FreeRuns owed;
  };

  Address lender{};  // This is 0 if the lender was this heap's own block and has been freed.
  Range pages;
  Range bytes;  // The rest of the first and the last page is other blocks', and is never free here.
  bool open = false;
  std::vector<Quarantined> quarantined;
  bool captured = false;  // A graph may have its addresses.
  std::optional<FreedLender> freed_lender{};

  bool is_unused() const {
    Bytes total = 0;
    for (const Quarantined& each : quarantined) total += each.range.size();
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
