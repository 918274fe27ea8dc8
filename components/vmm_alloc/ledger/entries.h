// One device's recorded allocations: those that are live, and those that were live at each of three peaks.
#pragma once

#include <array>
#include <chrono>

#include "components/vmm_alloc/core/common/address_table.h"
#include "components/vmm_alloc/core/pool/observer.h"
#include "components/vmm_alloc/ledger/origins.h"

namespace mmgp {

// See mmgp_when in api/ledger.h.
enum class When { kHighest, kPeakOfPhase, kPeakOfWindow, kNow };

// Callers must hold its owner's lock.
class Entries {
 public:
  using Time = std::chrono::steady_clock::time_point;

  struct Entry {
    Address at{};
    Bytes size = 0;
    Away away{};
    Time born{};
    OriginId origin = 0;
    std::uint32_t counted_in = 0;  // This numbers the ledger's totals that include it, and is 0 for none.
    std::uint64_t serial = 0;      // The first entry has 1.

    Address address() const { return at; }
    bool is_vacant() const { return serial == 0; }
    void vacate() { serial = 0; }
  };
  // See mmgp_group in api/ledger.h.
  struct Group {
    OriginId origin;
    std::uint32_t count;
    Bytes bytes, largest, away;
    float oldest, newest;
    Away::Kind where;
    std::uint32_t is_minor;
  };
  struct Level {
    Bytes total = 0;
    Time time{};
    std::uint32_t phase = 0;
    Bytes most_saved = 0;
  };

  Entry* find(Address address) { return live_.find(address); }
  // No live entry may have the address. The new one is part of no peak so far.
  void add(Entry entry);
  Entry remove(Entry& entry);
  template <class Visit>
  void for_each(Visit visit) const {
    live_.for_each(visit);
  }

  // What is live now is what was live at this peak.
  void set_peak(When which, Level level);
  const Level& peak(When which) const { return peaks_.at(static_cast<std::size_t>(which)).level; }
  // Groups the allocations, in no order. Their ages are those at `time`, and those below `least` are minor.
  std::vector<Group> gather(When when, Time time, Bytes least);

 private:
  // The allocations that were live at a peak are the live ones up to `serial`, and all in `freed`.
  struct Peak {
    Level level;
    std::uint64_t serial = 0;
    std::vector<Entry> freed;
  };

  AddressTable<Entry> live_;
  std::array<Peak, static_cast<std::size_t>(When::kNow)> peaks_;
  std::uint64_t serial_ = 0;
  // For each origin, this holds the index of its latest group, if the group that stands there has that origin.
  std::vector<std::uint32_t> latest_group_;
};

template <class Duration>
double in_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace mmgp
