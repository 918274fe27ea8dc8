// Accounts for the bytes that are lent to one heap. Lent bytes that are not free in an arena count as in use.
//
// The caller keeps a lender alive until its loan is repaid.
#pragma once

#include <functional>
#include <vector>

#include "components/vmm_alloc/core/heap/arena.h"
#include "components/vmm_alloc/core/heap/loan.h"

namespace mmgp {

// How many of a heap's bytes are in use.
struct HeapUsage {
  Bytes in_use = 0;  // This counts only VRAM.
  Bytes spilled = 0;
  Bytes peak_in_use = 0;  // The peak since pages were last released.
};

class Loans {
 public:
  Loans(DeviceTimeline& timeline, Pages& pages, Views& views, Arenas& arenas, HeapUsage& usage)
      : timeline_(timeline), pages_(pages), views_(views), arenas_(arenas), usage_(usage) {}

  bool empty() const { return loans_.empty(); }
  Loan* find(Address lender);
  // Maps the pages of `block`, which belong to `owner`, into this heap. The loan is closed at first.
  Loan& add(const Pages& owner, const Place& block, Timeline& user);
  // Makes the loan's bytes free in `arena`, whose stream must already be ordered after the lender's users.
  void open(Loan& loan, Arena& arena);
  void close(Address lender);
  void close_all();
  // A graph may have the addresses of the loans that are in use now.
  void note_capture();
  // One of the heap's own blocks, which is lent to that same heap, has been freed on `arena`'s stream.
  void note_lender_freed(Loan& loan, Arena& arena, const Place& place);
  // Takes just-freed bytes out of their arena again, if they belong to a closed loan.
  void quarantine_if_closed(const Place& freed);

  bool is_in_closed_loan(const Place& place) const;
  // Whether these pages are still mapped for a freed lender's loan, even if none of their bytes is in use.
  bool backs_freed_lender(Range pages) const;
  bool can_repay(bool graphs_are_gone) const;
  // Ends one unused loan, which needs an idle device. It returns the lender's address, which is 0 if the lender was
  // this heap's own block and has been freed, or nothing if every loan is in use.
  std::optional<Address> repay_one(bool graphs_are_gone);

  // Calls `place` while the bytes of the open loans are hidden from the arenas.
  std::optional<Place> place_outside(const std::function<std::optional<Place>()>& place);
  // Adds the bytes that the loans keep out of all blocks and arenas.
  void add_kept_bytes(FreeRuns& all) const;

 private:
  bool order_after(Loan::Use use, Timeline& stream);
  void quarantine(Loan& loan);
  void return_to_first_home(Loan& loan);
  void return_to_first_home(Loan::FreedLender& freed_lender, Range home, Arena& arena);
  bool can_repay(const Loan& loan, bool graphs_are_gone) const;
  void take_free(Range range, const std::function<void(Arena&, Run)>& visit);
  void note_use(Range range, bool in_use);

  DeviceTimeline& timeline_;
  Pages& pages_;
  Views& views_;
  Arenas& arenas_;
  HeapUsage& usage_;
  std::vector<Loan> loans_;
};

}  // namespace mmgp
