// How much VRAM the allocator may still take on one device.
#pragma once

#include <limits>
#include <optional>

#include "components/vmm_alloc/core/policy.h"
#include "components/vmm_alloc/core/resources.h"

namespace mmgp {

// All of them hold at once.
struct Limits {
  Bytes bytes = 0;                  // 0 is no limit.
  double share = 1;                 // Of the device's VRAM.
  double fraction = 1;              // Likewise, but set through PyTorch.
  std::optional<Bytes> headroom{};  // VRAM to leave free, if the user has chosen that.
};

class Room {
 public:
  static constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max();

  // Keeps bytes under the limit for an allocation that is made without the lock.
  class Promise {
   public:
    Promise(Room& room, Bytes bytes) : room_(room), bytes_(bytes) { room_.promised_ += bytes_; }
    ~Promise() { room_.promised_ -= bytes_; }
    Promise(const Promise&) = delete;
    Promise& operator=(const Promise&) = delete;

   private:
    Room& room_;
    const Bytes bytes_;
  };

  // Lets the headroom be used while it lives.
  class Headless {
   public:
    explicit Headless(Room& room) : room_(room), headroom_(room.headroom_) { room_.set_headroom(0); }
    ~Headless() { room_.set_headroom(headroom_); }
    Headless(const Headless&) = delete;
    Headless& operator=(const Headless&) = delete;

   private:
    Room& room_;
    const Bytes headroom_;
  };

  explicit Room(const Resources& resources) : resources_(resources) {}

  void set(const Limits& limits) {
    const double share = std::min(limits.share, limits.fraction);
    limit_ = share < 1 ? static_cast<Bytes>(share * static_cast<double>(resources_.total())) : kUnlimited;
    if (limits.bytes > 0) limit_ = std::min(limit_, limits.bytes);
    chosen_headroom_ = limits.headroom;
    set_spills(spills_);
  }

  void set_spills(bool spills) {
    spills_ = spills;
    const Bytes usual = spills ? Policy::headroom(resources_.total(), resources_.driver().is_under_windows()) : 0;
    set_headroom(chosen_headroom_.value_or(usual));
  }
  bool may_come_to_spill() const { return spills_ && resources_.reserved() > std::min(capacity_, limit_) / 4; }
  bool lacks_headroom() const { return resources_.driver_free() < headroom_ / 2; }

  Bytes headroom() const { return headroom_; }
  Bytes limit() const { return limit_; }
  bool over_limit() const { return resources_.reserved() > limit_; }
  Bytes left_by_limit() const { return excess(limit_, resources_.reserved() + promised_); }
  // Asks the driver, which on Windows would oversubscribe rather than fail.
  Bytes left() {
    const Bytes free = excess(resources_.driver_free(), headroom_);
    trusted_ = resources_.reserved() + std::min(free / 2, kMostTrusted);
    releases_when_asked_ = resources_.pages_released();
    capacity_ = resources_.reserved() + free;
    return std::min(left_by_limit(), free);
  }
  // The least of `wanted` and the room. Asking costs as much as mapping several pages, so an answer lasts a while.
  Bytes left_up_to(Bytes wanted) {
    const bool known =
        releases_when_asked_ == resources_.pages_released() && resources_.reserved() + wanted <= trusted_;
    return std::min(wanted, known ? left_by_limit() : left());
  }

 private:
  static constexpr Bytes kMostTrusted = 512 * MiB;

  // VRAM that stays free for what the driver and libraries allocate themselves.
  void set_headroom(Bytes headroom) {
    if (std::exchange(headroom_, headroom) != headroom) trusted_ = 0;
  }

  const Resources& resources_;
  bool spills_ = false;
  std::optional<Bytes> chosen_headroom_;
  Bytes limit_ = kUnlimited;
  Bytes promised_ = 0;
  Bytes headroom_ = 0;
  Bytes capacity_ = kUnlimited;            // When the driver was last asked.
  Bytes trusted_ = 0;                      // The reserved bytes up to which the driver's last answer holds.
  std::uint64_t releases_when_asked_ = 0;  // Pages are often released for somebody else to take.
};

}  // namespace mmgp
