// A queue of the RAM allocator's events. It is polled, because a free may run under any lock and so must not call out.
#pragma once

#include <array>
#include <optional>

#include "components/ram_alloc/system/system.h"

namespace mmgp::ram {

// Why cached pages went back, or that a request was left to the other allocator.
enum class Cause { kCap, kPressure, kPinning, kDisabled, kFallback };

struct Notice {
  Cause cause = Cause::kCap;
  Bytes bytes = 0;
  std::uint64_t count = 0;
  System::Time time;  // This is the time of the first event that the notice counts.
};

// Events of one cause within a second are merged into one notice. When the queue is full, the oldest is dropped.
class Notices {
 public:
  void add(Cause cause, Bytes bytes, System::Time now) {
    for (std::size_t at = end_; at > begin_ && now - slot(at - 1).time < std::chrono::seconds(1); --at) {
      if (Notice& recent = slot(at - 1); recent.cause == cause) {
        recent = {cause, recent.bytes + bytes, recent.count + 1, recent.time};
        return;
      }
    }
    if (end_ - begin_ == ring_.size()) ++begin_;
    slot(end_++) = {cause, bytes, 1, now};
  }

  std::optional<Notice> take_oldest() { return begin_ == end_ ? std::nullopt : std::optional(slot(begin_++)); }

 private:
  Notice& slot(std::size_t index) { return ring_[index % ring_.size()]; }

  std::array<Notice, 1024> ring_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

}  // namespace mmgp::ram
