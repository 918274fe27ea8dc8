#include "components/vmm_alloc/core/heap/placement_cache.h"

#include <utility>

namespace mmgp {
namespace {

constexpr std::size_t kFewestEntries = 256;
constexpr std::size_t kMostEntries = std::size_t{1} << 20;  // 16 MiB of RAM, for half a million placements.

}  // namespace

Address& PlacementCache::recall(Signature live, Bytes size) {
  if (2 * used_ >= entries_.size()) make_room();
  const std::uint64_t key = mix(live + size) | std::uint64_t{1} << 63;
  Entry& entry = entry_for(key);
  used_ += entry.key == 0 ? 1 : 0;
  entry.key = key;
  return entry.address;
}

PlacementCache::Entry& PlacementCache::entry_for(std::uint64_t key) {
  for (std::uint64_t i = key;; ++i) {
    Entry& entry = entries_[i & (entries_.size() - 1)];
    if (entry.key == key || entry.key == 0) return entry;
  }
}

void PlacementCache::make_room() {
  if (entries_.size() == kMostEntries) {
    std::fill(entries_.begin(), entries_.end(), Entry{});
    used_ = 0;
    return;
  }
  const std::size_t size = std::max(kFewestEntries, 2 * entries_.size());
  for (const Entry& entry : std::exchange(entries_, std::vector<Entry>(size))) {
    if (entry.key != 0) entry_for(entry.key) = entry;
  }
}

}  // namespace mmgp
