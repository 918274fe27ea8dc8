// Who holds each large allocation, now and at the peak of the present phase.
#pragma once

#include <array>
#include <chrono>

#include "components/base/mutex.h"
#include "components/vmm_alloc/core/common/address_table.h"
#include "components/vmm_alloc/driver/driver.h"
#include "components/vmm_alloc/ledger/origins.h"

namespace mmgp {

// Any thread may call any method, also under a device's lock.
class Ledger {
 public:
  // Allocations of one origin, with their ages in seconds. Those may be off by a few milliseconds.
  struct Group {
    std::uint64_t origin, count;
    Bytes bytes, largest;
    double oldest, newest;
  };
  struct Moment {
    Bytes total = 0;  // The total includes the allocations that are too small to be recorded.
    double seconds_ago = 0;
    std::vector<Group> groups;
  };
  struct Totals {
    std::uint64_t origin, count;
    Bytes bytes;
    std::uint64_t freed;
    double lifetimes;  // This sums the lifetimes, in seconds, of the allocations that were freed.
  };
  struct Peaks {
    Bytes allocated, reserved;
  };

  void set_least(Bytes least);

  // `now` holds the device's totals just after the allocation. A failure in here loses the entry, and nothing else.
  void note_allocation(int device, Address address, Bytes size, Peaks now) noexcept;
  void note_free(int device, Address address, Bytes size, Bytes allocated) noexcept;
  // Notes that the pager has given an allocation another address.
  void note_move(int device, Address from, Address to) noexcept;
  // The earlier allocator's tensors are one entry, which has this size from now on.
  void note_inherited(int device, Bytes size, Peaks now) noexcept;

  std::vector<int> devices() const;
  // Returns the highest allocated and reserved bytes since the previous call.
  Peaks take_peaks(int device);
  void begin_phase();
  Moment now(int device, Bytes least);
  Moment at_peak(int device, Bytes least);
  // Returns up to `most` single allocations of at least `least` bytes, the largest first.
  std::vector<Group> largest(int device, Bytes least, std::size_t most);
  std::vector<Totals> totals();
  void reset_totals();
  std::string describe(OriginId origin);

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    Address at{};
    Bytes size = 0;
    std::uint64_t serial = 0;  // The first entry has 1.
    Clock::time_point born;
    OriginId origin = 0;

    Address address() const { return at; }
    bool is_vacant() const { return serial == 0; }
    void vacate() { serial = 0; }
  };
  // The allocations that were live at the peak are those in `live` up to `peak_serial`, and all in `freed_since_peak`.
  struct DeviceEntries {
    AddressTable<Entry> live;
    std::vector<Entry> freed_since_peak;
    std::uint64_t peak_serial = 0;
    Clock::time_point peak_time;
  };
  // A small allocation updates only these gauges, and takes no lock unless it sets a new peak.
  struct Gauges {
    std::atomic<bool> used{false};
    std::atomic<Bytes> allocated{0}, phase_peak{0}, recent_allocated{0}, recent_reserved{0};
  };

  DeviceEntries& entries_of(int device) MMGP_REQUIRES(mutex_) { return entries_.at(static_cast<std::size_t>(device)); }
  Gauges& note_levels(int device, Peaks now);
  void note_peak(int device, Bytes allocated, Clock::time_point time) MMGP_REQUIRES(mutex_);
  Moment gather(const DeviceEntries& entries, Bytes least, bool at_peak, Clock::time_point time) const
      MMGP_REQUIRES(mutex_);

  std::atomic<Bytes> least_{~Bytes{0}};
  std::atomic<Bytes> least_live_{~Bytes{0}};  // No live entry is smaller than this.
  std::array<Gauges, kMaxDevices> gauges_;
  Mutex mutex_;
  std::array<DeviceEntries, kMaxDevices> entries_ MMGP_GUARDED_BY(mutex_);
  Origins origins_ MMGP_GUARDED_BY(mutex_);
  std::vector<Totals> totals_ MMGP_GUARDED_BY(mutex_);  // The index is the OriginId.
  std::uint64_t serial_ MMGP_GUARDED_BY(mutex_) = 0;
  std::uint64_t totals_from_ MMGP_GUARDED_BY(mutex_) = 0;
};

}  // namespace mmgp
