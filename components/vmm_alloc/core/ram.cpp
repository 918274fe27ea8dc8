#include "components/vmm_alloc/core/ram.h"

#include "components/vmm_alloc/core/shortage_text.h"

namespace mmgp {
namespace {

constexpr Bytes kLeastMargin = 4 * GiB;

}  // namespace

Ram::Claim::Claim(Ram& ram, Driver& driver, std::string owner, Bytes bytes)
    : ram_(ram), owner_(std::move(owner)), bytes_(bytes) {
  keep_margin(driver, bytes, ram.total_);
  const std::lock_guard lock(ram.mutex_);
  ram.keep_cap(bytes);
  Holding& holding = ram.holdings_[owner_];
  holding = {holding.blocks + 1, holding.bytes + bytes};
  ram.total_ += bytes;
}

Ram::Claim::~Claim() {
  const std::lock_guard lock(ram_.mutex_);
  Holding& holding = ram_.holdings_[owner_];
  holding = {holding.blocks - 1, holding.bytes - bytes_};
  if (holding.blocks == 0) ram_.holdings_.erase(owner_);
  ram_.total_ -= bytes_;
}

void Ram::keep_margin(Driver& driver, Bytes bytes, Bytes held) {
  const std::vector<os::RamLevel> levels = driver.ram_levels();
  if (levels.empty()) throw RamShort("the system does not say how much RAM is available");
  for (const auto& [total, said] : levels) {
    const Bytes available =
        std::min(said, excess(total, held));  // A container may not be charged for a driver's pages.
    const Bytes margin = std::max(total / 10, kLeastMargin);
    if (bytes <= excess(available, margin)) continue;
    throw RamShort(in_words(bytes) + " more of pinned RAM would leave less than the margin of " + in_words(margin) +
                   ": " + in_words(available) + " of " + in_words(total) + " is available");
  }
}

void Ram::require(Driver& driver, Bytes bytes) {
  keep_margin(driver, bytes, total_);
  const std::lock_guard lock(mutex_);
  keep_cap(bytes);
}

void Ram::set_cap(Bytes cap) {
  const std::lock_guard lock(mutex_);
  cap_ = cap;
}

std::map<std::string, Ram::Holding> Ram::by_owner() {
  const std::lock_guard lock(mutex_);
  return holdings_;
}

void Ram::keep_cap(Bytes bytes) const {
  if (cap_ == 0 || bytes <= excess(cap_, total_)) return;
  throw RamShort(in_words(bytes) + " more of pinned RAM would exceed the cap of " + in_words(cap_) + ": " +
                 in_words(total_) + " is pinned");
}

}  // namespace mmgp
