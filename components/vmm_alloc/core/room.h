// How much VRAM the allocator may still take on one device.
#pragma once

#include <limits>

#include "components/vmm_alloc/core/resources.h"

namespace mmgp {

// All of them hold at once.
struct Limits {
  Bytes bytes = 0;      // 0 is no limit.
  double share = 1;     // Of the device's VRAM.
  double fraction = 1;  // Likewise, but set through PyTorch.
};

class Room {
 public:
  static constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max();

  explicit Room(const Resources& resources) : resources_(resources) {}

  void set(const Limits& limits) {
    const double share = std::min(limits.share, limits.fraction);
    limit_ = share < 1 ? static_cast<Bytes>(share * static_cast<double>(resources_.total())) : kUnlimited;
    if (limits.bytes > 0) limit_ = std::min(limit_, limits.bytes);
  }

  Bytes limit() const { return limit_; }
  bool over_limit() const { return resources_.reserved() > limit_; }
  // Asks the driver, which on Windows would oversubscribe rather than fail.
  Bytes left() const { return std::min(excess(limit_, resources_.reserved()), resources_.driver_free()); }

 private:
  const Resources& resources_;
  Bytes limit_ = kUnlimited;
};

}  // namespace mmgp
