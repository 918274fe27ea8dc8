#include "components/vmm_alloc/core/host/pinned_budget.h"

#include "components/vmm_alloc/core/common/oom_message.h"

namespace mmgp {
namespace {

// Says how these bytes would break the margin. The text is empty if they would not.
std::string breach_of_margin(Driver& driver, Bytes bytes, Bytes held) {
  const std::vector<os::RamLevel> levels = driver.ram_levels();
  if (levels.empty()) return "the system does not say how much RAM is available";
  for (const os::RamLevel level : levels) {
    // A container may not be charged for a driver's pages.
    const Bytes available = std::min(level.available, excess(level.total, held));
    if (bytes <= excess(available, level.margin())) continue;
    return in_words(bytes) + " more of pinned RAM would leave less than the margin of " + in_words(level.margin()) +
           ": " + in_words(available) + " of " + in_words(level.total) + " is available";
  }
  return {};
}

}  // namespace

PinnedBudget::Claim::Claim(PinnedBudget& ram, Driver& driver, std::string owner, Bytes bytes)
    : ram_(ram), owner_(std::move(owner)), bytes_(bytes) {
  ram.keep_margin(driver, bytes, ram.total_);
  const Lock lock(ram.mutex_);
  ram.keep_cap(bytes);
  Holding& holding = ram.holdings_[owner_];
  holding = {holding.blocks + 1, holding.bytes + bytes};
  ram.total_ += bytes;
}

PinnedBudget::Claim::~Claim() {
  const Lock lock(ram_.mutex_);
  Holding& holding = ram_.holdings_[owner_];
  holding = {holding.blocks - 1, holding.bytes - bytes_};
  if (holding.blocks == 0) ram_.holdings_.erase(owner_);
  ram_.total_ -= bytes_;
}

void PinnedBudget::keep_margin(Driver& driver, Bytes bytes, Bytes held) const {
  std::string refusal = breach_of_margin(driver, bytes, held);
  if (!refusal.empty() && reclaim()) refusal = breach_of_margin(driver, bytes, held);
  if (!refusal.empty()) throw RamShort(refusal);
}

bool PinnedBudget::reclaim() const {
  const ReclaimHook hook = reclaim_hook_;
  if (hook) hook();
  return hook != nullptr;
}

void PinnedBudget::require(Driver& driver, Bytes bytes) {
  keep_margin(driver, bytes, total_);
  const Lock lock(mutex_);
  keep_cap(bytes);
}

void PinnedBudget::set_cap(Bytes cap) {
  const Lock lock(mutex_);
  cap_ = cap;
}

std::map<std::string, PinnedBudget::Holding> PinnedBudget::by_owner() {
  const Lock lock(mutex_);
  return holdings_;
}

void PinnedBudget::keep_cap(Bytes bytes) const {
  if (cap_ == 0 || bytes <= excess(cap_, total_)) return;
  throw RamShort(in_words(bytes) + " more of pinned RAM would exceed the cap of " + in_words(cap_) + ": " +
                 in_words(total_) + " is pinned");
}

}  // namespace mmgp
