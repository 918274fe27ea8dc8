#include "components/vmm_alloc/ledger/ledger.h"

#include "components/vmm_alloc/driver/os.h"

namespace mmgp {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

void raise_to(std::atomic<Bytes>& peak, Bytes level) {
  if (level > peak.load(kRelaxed)) peak.store(level, kRelaxed);
}

template <class Duration>
double in_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace

void Ledger::set_least(Bytes least) {
  const Lock lock(mutex_);
  least_ = least;
  for (const DeviceEntries& entries : entries_) {
    entries.live.for_each([&](const Entry& entry) { least = std::min(least, entry.size); });
  }
  least_live_ = least;
}

void Ledger::note_allocation(int device, Address address, Bytes size, Peaks now) noexcept try {
  const Gauges& gauges = note_levels(device, now);
  const bool is_large = size >= least_.load(kRelaxed);
  if (!is_large && now.allocated <= gauges.phase_peak.load(kRelaxed)) return;
  const std::uint64_t key = is_large ? Origins::key_of_caller() : 0;
  const Lock lock(mutex_);
  const auto time = os::coarse_now();
  if (is_large && size >= least_) {
    const OriginId origin = origins_.find_or_add(key);
    if (origin >= totals_.size()) totals_.resize(origin + 1);
    entries_of(device).live.slot_to_fill(address) = {address, size, ++serial_, time, origin};
    ++totals_[origin].count;
    totals_[origin].bytes += size;
  }
  if (now.allocated > gauges.phase_peak) note_peak(device, now.allocated, time);
} catch (const std::exception&) {
  return;
}

void Ledger::note_free(int device, Address address, Bytes size, Bytes allocated) noexcept try {
  gauges_[static_cast<std::size_t>(device)].allocated.store(allocated, kRelaxed);
  if (size < least_live_.load(kRelaxed)) return;
  const Lock lock(mutex_);
  DeviceEntries& entries = entries_of(device);
  Entry* const found = entries.live.find(address);
  if (!found) return;
  const Entry entry = *found;
  entries.live.remove(*found);
  if (entry.serial > totals_from_) {
    ++totals_[entry.origin].freed;
    totals_[entry.origin].lifetimes += in_seconds(os::coarse_now() - entry.born);
  }
  if (entry.serial <= entries.peak_serial) entries.freed_since_peak.push_back(entry);
} catch (const std::exception&) {
  return;
}

void Ledger::note_move(int device, Address from, Address to) noexcept try {
  const Lock lock(mutex_);
  auto& live = entries_of(device).live;
  if (Entry* const found = live.find(from)) {
    Entry entry = *found;
    live.remove(*found);
    entry.at = to;
    live.slot_to_fill(to) = entry;
  }
} catch (const std::exception&) {
  return;
}

void Ledger::note_inherited(int device, Bytes size, Peaks now) noexcept try {
  const Gauges& gauges = note_levels(device, now);
  const Lock lock(mutex_);
  const auto time = os::coarse_now();
  DeviceEntries& entries = entries_of(device);
  Entry* const before = entries.live.find(Address{});  // The inherited entry is kept at address 0, which no block has.
  const auto born = before ? before->born : time;
  if (before && before->serial <= entries.peak_serial) entries.freed_since_peak.push_back(*before);
  if (before) entries.live.remove(*before);
  if (Origins::kInherited >= totals_.size()) totals_.resize(Origins::kInherited + 1);
  if (size > 0) entries.live.slot_to_fill(Address{}) = {Address{}, size, ++serial_, born, Origins::kInherited};
  if (now.allocated > gauges.phase_peak) note_peak(device, now.allocated, time);
} catch (const std::exception&) {
  return;
}

std::vector<int> Ledger::devices() const {
  std::vector<int> used;
  for (std::size_t device = 0; device < gauges_.size(); ++device) {
    if (gauges_[device].used) used.push_back(static_cast<int>(device));
  }
  return used;
}

Ledger::Peaks Ledger::take_peaks(int device) {
  Gauges& gauges = gauges_.at(static_cast<std::size_t>(device));
  return {gauges.recent_allocated.exchange(0), gauges.recent_reserved.exchange(0)};
}

void Ledger::begin_phase() {
  const Lock lock(mutex_);
  for (const int device : devices())
    note_peak(device, gauges_[static_cast<std::size_t>(device)].allocated, os::coarse_now());
}

Ledger::Moment Ledger::now(int device, Bytes least) {
  const Lock lock(mutex_);
  const Bytes total = gauges_.at(static_cast<std::size_t>(device)).allocated;
  Moment moment = gather(entries_of(device), least, false, os::coarse_now());
  moment.total = total;
  return moment;
}

Ledger::Moment Ledger::at_peak(int device, Bytes least) {
  const Lock lock(mutex_);
  const Bytes total = gauges_.at(static_cast<std::size_t>(device)).phase_peak;
  const DeviceEntries& entries = entries_of(device);
  Moment moment = gather(entries, least, true, entries.peak_time);
  moment.total = total;
  return moment;
}

std::vector<Ledger::Group> Ledger::largest(int device, Bytes least, std::size_t most) {
  std::vector<Group> all;
  {
    const Lock lock(mutex_);
    const auto time = os::coarse_now();
    entries_of(device).live.for_each([&](const Entry& entry) {
      const double age = in_seconds(time - entry.born);
      if (entry.size >= least) all.push_back({entry.origin, 1, entry.size, entry.size, age, age});
    });
  }
  const auto end = all.begin() + static_cast<std::ptrdiff_t>(std::min(most, all.size()));
  std::partial_sort(all.begin(), end, all.end(), [](const Group& one, const Group& other) {
    return std::pair(one.bytes, one.oldest) > std::pair(other.bytes, other.oldest);
  });
  all.erase(end, all.end());
  return all;
}

std::vector<Ledger::Totals> Ledger::totals() {
  const Lock lock(mutex_);
  std::vector<Totals> used;
  for (std::size_t origin = 0; origin < totals_.size(); ++origin) {
    if (totals_[origin].count > 0) used.emplace_back(totals_[origin]).origin = origin;
  }
  return used;
}

void Ledger::reset_totals() {
  const Lock lock(mutex_);
  std::fill(totals_.begin(), totals_.end(), Totals{});
  totals_from_ = serial_;
}

std::string Ledger::describe(OriginId origin) {
  const Lock lock(mutex_);
  return origins_.describe(origin);
}

Ledger::Gauges& Ledger::note_levels(int device, Peaks now) {
  Gauges& gauges = gauges_[static_cast<std::size_t>(device)];
  gauges.used.store(true, kRelaxed);
  gauges.allocated.store(now.allocated, kRelaxed);
  raise_to(gauges.recent_allocated, now.allocated);
  raise_to(gauges.recent_reserved, now.reserved);
  return gauges;
}

void Ledger::note_peak(int device, Bytes allocated, Clock::time_point time) {
  DeviceEntries& entries = entries_of(device);
  entries.freed_since_peak.clear();
  entries.peak_serial = serial_;
  entries.peak_time = time;
  gauges_[static_cast<std::size_t>(device)].phase_peak = allocated;
}

// Groups a device's allocations by origin, with the largest group first.
Ledger::Moment Ledger::gather(const DeviceEntries& entries, Bytes least, bool at_peak, Clock::time_point time) const {
  Moment moment{0, in_seconds(os::coarse_now() - time), {}};
  // For each origin, this holds its index in the groups plus one, or 0 if it has no group yet.
  std::vector<std::uint32_t> places(totals_.size());
  const auto add = [&](const Entry& entry) {
    if (entry.size < least || (at_peak && entry.serial > entries.peak_serial)) return;
    const double age = in_seconds(time - entry.born);
    if (places[entry.origin] == 0) {
      moment.groups.push_back({entry.origin, 0, 0, 0, age, age});
      places[entry.origin] = static_cast<std::uint32_t>(moment.groups.size());
    }
    Group& group = moment.groups[places[entry.origin] - 1];
    ++group.count;
    group.bytes += entry.size;
    group.largest = std::max(group.largest, entry.size);
    group.oldest = std::max(group.oldest, age);
    group.newest = std::min(group.newest, age);
  };
  entries.live.for_each(add);
  if (at_peak) std::for_each(entries.freed_since_peak.begin(), entries.freed_since_peak.end(), add);
  std::sort(moment.groups.begin(), moment.groups.end(), [](const Group& one, const Group& other) {
    return std::pair(other.bytes, one.origin) < std::pair(one.bytes, other.origin);
  });
  return moment;
}

}  // namespace mmgp
