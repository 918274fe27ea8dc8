// Tells a stream that is at work beside others from one whose phase is over.
//
// Taking a stream's free bytes saves VRAM if it has finished, and only causes churn if it comes back for them. So they
// are taken once. A stream that soon allocates again is busy from then on, and keeps its bytes while there is room.
// Time is counted in the heap's allocations, so that a pause of the whole job changes nothing.
#pragma once

#include <cstdint>

#include "components/base/units.h"

namespace mmgp {

class StreamActivity {
 public:
  // A stream that sits out so many allocations of others is idle. Taking its bytes that rarely costs little.
  static constexpr std::uint64_t kAllocationsUntilIdle = 16384;

  void note_allocation(std::uint64_t now) {
    if (now - last_allocation_ >= kAllocationsUntilIdle) lost_ = 0;
    came_back_ = lost_ > 0;
    last_allocation_ = now;
  }
  void note_loss(Bytes bytes) { lost_ += bytes; }

  // Whether this stream, which is allocating, should take `wanted` bytes from `other` although there is room for new
  // pages. A demand far beyond what it has lost itself is taken for the start of a new phase.
  bool may_take_from(const StreamActivity& other, Bytes wanted) const {
    return !finds_busy(other) || lost_ < wanted / 2;
  }
  // Whether `other` is busy at the time of this stream's latest allocation.
  bool finds_busy(const StreamActivity& other) const {
    return other.came_back_ && last_allocation_ - other.last_allocation_ < kAllocationsUntilIdle;
  }

 private:
  std::uint64_t last_allocation_ = 0;
  Bytes lost_ = 0;  // The bytes that other streams have taken since this one was last idle.
  bool came_back_ = false;
};

}  // namespace mmgp
