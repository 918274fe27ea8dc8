#include "components/vmm_alloc/ledger/entries.h"

#include <algorithm>

namespace mmgp {

void Entries::add(Entry entry) {
  entry.serial = ++serial_;
  live_.slot_to_fill(entry.at) = entry;
}

Entries::Entry Entries::remove(Entry& entry) {
  const Entry copy = entry;
  live_.remove(entry);
  for (Peak& peak : peaks_) {
    if (copy.serial <= peak.serial) peak.freed.push_back(copy);
  }
  return copy;
}

void Entries::set_peak(When which, Level level) {
  Peak& peak = peaks_.at(static_cast<std::size_t>(which));
  peak.level = level;
  peak.serial = serial_;
  peak.freed.clear();
}

std::vector<Entries::Group> Entries::gather(When when, Time time, Bytes least) {
  constexpr std::uint32_t kNone = ~std::uint32_t{0};
  const Peak* peak = when == When::kNow ? nullptr : &peaks_.at(static_cast<std::size_t>(when));
  std::vector<Group> groups;
  std::vector<std::uint32_t> earlier;  // For each group, this is the one before it that has the same origin.
  const auto add = [&](const Entry& entry) {
    if (peak && entry.serial > peak->serial) return;
    if (entry.origin >= latest_group_.size()) latest_group_.resize(2 * std::size_t{entry.origin} + 1);
    std::uint32_t& latest = latest_group_[entry.origin];
    if (latest >= groups.size() || groups[latest].origin != entry.origin) latest = kNone;
    const std::uint32_t is_minor = entry.size < least ? 1 : 0;
    const auto age = static_cast<float>(std::max(in_seconds(time - entry.born), 0.0));
    std::uint32_t at = latest;
    while (at != kNone && (groups[at].where != entry.away.kind || groups[at].is_minor != is_minor)) at = earlier[at];
    if (at == kNone) {
      earlier.push_back(latest);
      at = latest = static_cast<std::uint32_t>(groups.size());
      groups.push_back({entry.origin, 0, 0, 0, 0, age, age, entry.away.kind, is_minor});
    }
    Group& group = groups[at];
    ++group.count;
    group.bytes += entry.size;
    group.away += entry.away.bytes;
    group.largest = std::max(group.largest, entry.size);
    group.oldest = std::max(group.oldest, age);
    group.newest = std::min(group.newest, age);
  };
  live_.for_each(add);
  if (peak) std::for_each(peak->freed.begin(), peak->freed.end(), add);
  return groups;
}

}  // namespace mmgp
