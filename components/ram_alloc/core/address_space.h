// The reserved addresses, and which of them have memory behind them.
#pragma once

#include <map>
#include <set>

#include "components/base/free_runs.h"
#include "components/ram_alloc/system/system.h"

namespace mmgp::ram {

// These return the huge pages that lie wholly inside a range, which may be none, and the huge pages that it touches.
constexpr Range huge_pages_inside(Range range) {
  return {Address{round_up(raw(range.begin), kHugePage)}, Address{round_down(raw(range.end), kHugePage)}};
}
constexpr Range huge_pages_around(Range range) {
  return {Address{round_down(raw(range.begin), kHugePage)}, Address{round_up(raw(range.end), kHugePage)}};
}

class AddressSpace {
 public:
  explicit AddressSpace(System& system) : system_(system) {}
  ~AddressSpace();
  AddressSpace(const AddressSpace&) = delete;
  AddressSpace& operator=(const AddressSpace&) = delete;

  // Reserves at least `size` bytes of addresses, in whole huge pages that adjoin no other reservation. Returns an empty
  // range if the system refuses.
  Range grow(Bytes size);
  // Releases the reservation that holds `address` and returns its usable range. Returns an empty range if part of it is
  // still committed, or the system refuses.
  Range shrink_at(Address address);

  // Commits what is not committed in `range`, and returns those parts. If the system refuses one, the rest are left.
  struct Committed {
    std::vector<Range> parts;
    bool whole = true;
  };
  Committed commit(Range range);
  bool decommit(Range range);

  bool can_move() { return !move_failed_ && seams_.size() < kMostSeams && system_.can_move(); }
  // Moves the pages of `from` to the addresses at `to`, and leaves `from` committed. Returns an empty range on success,
  // or else the target addresses of the failed move, which must never be used or released again.
  Range move(Range from, Address to);

  Bytes committed() const { return usable_ - uncommitted_.total(); }

 private:
  // A seam is a boundary of a committed or moved range. Each may cost a kernel mapping, of which Linux allows a process
  // 65,530.
  static constexpr std::size_t kMostSeams = 8192;
  // Each decommitted hole costs two kernel mappings. Beyond this many holes, pages are discarded and stay mapped.
  static constexpr std::size_t kMostHoles = 2048;

  struct Reservation {
    Range whole;
    Range usable;
  };

  System& system_;
  std::map<Address, Reservation> reservations_;  // The key is the end of the usable part.
  FreeRuns uncommitted_;
  FreeRuns holes_;           // These uncommitted ranges are inaccessible, and not merely discarded.
  std::set<Address> seams_;  // These are the boundaries of each commit and each move.
  Bytes usable_ = 0;
  bool move_failed_ = false;
};

}  // namespace mmgp::ram
