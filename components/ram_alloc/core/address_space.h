// The reserved addresses, and which of them have memory behind them.
#pragma once

#include <map>
#include <set>

#include "components/base/free_runs.h"
#include "components/ram_alloc/system/system.h"

namespace mmgp::ram {

// The huge pages that lie wholly inside a range, which may be none; and those that it touches.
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

  // At least so many new addresses, in whole huge pages that adjoin no others. Empty if the system refuses.
  Range grow(Bytes size);
  // Returns what `grow` gave around this address to the system, if none of it is committed. Otherwise empty.
  Range shrink_at(Address address);

  // Commits what is not committed in `range`, and returns those parts. If the system refuses one, the rest are left.
  struct Committed {
    std::vector<Range> parts;
    bool whole = true;
  };
  Committed commit(Range range);
  bool decommit(Range range);

  bool can_move() { return !move_failed_ && seams_.size() < kMostSeams && system_.can_move(); }
  // `from` keeps its commitment and loses its pages. Returns the addresses from `to` on that a failure has put in
  // doubt, which must never be used or returned again.
  Range move(Range from, Address to);

  Bytes committed() const { return usable_ - uncommitted_.total(); }

 private:
  // Each seam may be a mapping of its own, and Linux allows a process 65,530.
  static constexpr std::size_t kMostSeams = 8192;
  // Likewise, each decommitted hole costs two. Beyond so many, pages are only discarded.
  static constexpr std::size_t kMostHoles = 2048;

  struct Reservation {
    Range whole;
    Range usable;
  };

  System& system_;
  std::map<Address, Reservation> reservations_;  // By the end of the usable part.
  FreeRuns uncommitted_;
  FreeRuns holes_;           // Those of them that were not merely discarded.
  std::set<Address> seams_;  // The ends of what one commit or one move has made.
  Bytes usable_ = 0;
  bool move_failed_ = false;
};

}  // namespace mmgp::ram
