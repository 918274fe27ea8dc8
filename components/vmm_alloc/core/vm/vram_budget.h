// How much VRAM the allocator may still take on one device.
#pragma once

#include <limits>
#include <optional>

#include "components/vmm_alloc/core/common/policy.h"
#include "components/vmm_alloc/core/vm/resources.h"

namespace mmgp {

// All of these limits hold at once.
struct Limits {
  Bytes bytes = 0;                  // 0 is no limit.
  double share = 1;                 // A share of the device's VRAM.
  double fraction = 1;              // The share that was set through PyTorch.
  std::optional<Bytes> headroom{};  // VRAM to leave free, if the user has chosen that.
};

class VramBudget {
 public:
  static constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max();

  // Keeps bytes under the limit for an allocation that is made without the lock.
  class Reservation {
   public:
    Reservation(VramBudget& budget, Bytes bytes) : budget_(budget), bytes_(bytes) { budget_.reserved_ahead_ += bytes_; }
    ~Reservation() { budget_.reserved_ahead_ -= bytes_; }
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;

   private:
    VramBudget& budget_;
    const Bytes bytes_;
  };

  // Lets the headroom be used while it lives.
  class ScopedIgnoreHeadroom {
   public:
    explicit ScopedIgnoreHeadroom(VramBudget& budget) : budget_(budget), headroom_(budget.headroom_) {
      budget_.set_headroom(0);
    }
    ~ScopedIgnoreHeadroom() { budget_.set_headroom(headroom_); }
    ScopedIgnoreHeadroom(const ScopedIgnoreHeadroom&) = delete;
    ScopedIgnoreHeadroom& operator=(const ScopedIgnoreHeadroom&) = delete;

   private:
    VramBudget& budget_;
    const Bytes headroom_;
  };

  // While it lives, a GPU that was full when the driver was last asked is taken to be full still.
  class ScopedStayFull {
   public:
    explicit ScopedStayFull(VramBudget& budget) : budget_(budget) { budget_.stays_full_ = true; }
    ~ScopedStayFull() { budget_.stays_full_ = false; }
    ScopedStayFull(const ScopedStayFull&) = delete;
    ScopedStayFull& operator=(const ScopedStayFull&) = delete;

   private:
    VramBudget& budget_;
  };

  explicit VramBudget(const Resources& resources) : resources_(resources) {}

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
  void set_paged(bool is_paged) { is_paged_ = is_paged; }
  bool is_paged() const { return is_paged_; }
  // All that the allocator may hold, by the driver's last answer.
  Bytes capacity() const { return std::min(capacity_, limit_); }
  bool may_come_to_spill() const { return spills_ && resources_.reserved() > capacity() / 4; }
  bool lacks_headroom() const { return resources_.driver_free() < headroom_ / 2; }

  Bytes headroom() const { return headroom_; }
  Bytes limit() const { return limit_; }
  bool over_limit() const { return resources_.reserved() > limit_; }
  Bytes left_by_limit() const { return excess(limit_, resources_.reserved() + reserved_ahead_); }
  // Asks the driver, which on Windows would oversubscribe rather than fail.
  Bytes left() {
    const Bytes all_free = resources_.driver_free();
    const Bytes free = excess(all_free, headroom_);
    elsewhere_ = excess(resources_.total(), resources_.reserved() + all_free);
    trusted_ = resources_.reserved() + std::min(free / 2, kMostTrusted);
    releases_when_asked_ = resources_.pages_released();
    capacity_ = resources_.reserved() + free;
    return std::min(left_by_limit(), free);
  }
  // What `left` would return if nobody else had taken or freed VRAM since it was last called.
  Bytes left_as_last_seen() const { return std::min(left_by_limit(), excess(capacity_, resources_.reserved())); }
  // The VRAM that was neither free nor the allocator's when the driver was last asked.
  Bytes elsewhere_as_last_seen() const { return elsewhere_; }
  // Returns `wanted`, or what is left if that is less. Asking the driver costs as much as mapping several pages, so an
  // answer lasts a while.
  Bytes left_up_to(Bytes wanted) {
    if (stays_full_ && left_as_last_seen() < resources_.granule()) return 0;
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
  bool is_paged_ = false;
  bool stays_full_ = false;
  std::optional<Bytes> chosen_headroom_;
  Bytes limit_ = kUnlimited;
  Bytes reserved_ahead_ = 0;
  Bytes headroom_ = 0;
  Bytes elsewhere_ = 0;
  Bytes capacity_ = kUnlimited;            // The capacity when the driver was last asked.
  Bytes trusted_ = 0;                      // The reserved bytes up to which the driver's last answer holds.
  std::uint64_t releases_when_asked_ = 0;  // Pages are often released for somebody else to take.
};

}  // namespace mmgp
