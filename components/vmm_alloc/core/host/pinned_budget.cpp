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
  ram.keep_margin(driver, bytes, true);
  const Lock lock(ram.mutex_);
  if (owner_ == kFramework) {
    ram.uncapped_ += bytes;
  } else {
    ram.keep_cap(bytes);
  }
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
  if (owner_ == kFramework) ram_.uncapped_ -= bytes_;
}

void PinnedBudget::keep_margin(Driver& driver, Bytes bytes, bool are_unclaimed) const {
  const auto breach = [&] { return breach_of_margin(driver, bytes, are_unclaimed ? total_.load() : 0); };
  std::string refusal = breach();
  if (!refusal.empty() && reclaim()) refusal = breach();
  if (!refusal.empty()) throw RamShort(refusal);
}

bool PinnedBudget::reclaim() const {
  const ReclaimHook hook = reclaim_hook_;
  if (hook) hook();
  const Lock lock(caches_mutex_);
  for (const auto& [key, release] : caches_) release();
  return hook != nullptr || !caches_.empty();
}

void PinnedBudget::set_cache(const void* key, std::function<void()> release) {
  const Lock lock(caches_mutex_);
  if (release) {
    caches_[key] = std::move(release);
  } else {
    caches_.erase(key);
  }
}

void PinnedBudget::require(Driver& driver, Bytes bytes) {
  keep_margin(driver, bytes, true);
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
  const Bytes capped = total_ - uncapped_;
  if (cap_ == 0 || bytes <= excess(cap_, capped)) return;
  throw RamShort(in_words(bytes) + " more of pinned RAM would exceed the cap of " + in_words(cap_) + ": " +
                 in_words(capped) + " is pinned");
}

}  // namespace mmgp
