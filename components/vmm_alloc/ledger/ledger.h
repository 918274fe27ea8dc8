// Who holds each allocation, now and at the peaks. Large ones are always recorded; see small_allocations.h for the
// rest.
#pragma once

#include <optional>

#include "components/base/mutex.h"
#include "components/vmm_alloc/driver/driver.h"
#include "components/vmm_alloc/ledger/attribution.h"
#include "components/vmm_alloc/ledger/entries.h"
#include "components/vmm_alloc/ledger/small_allocations.h"

namespace mmgp {

// Any thread may call any method, also under a device's lock. A failure in a `note_` method loses only its entry.
class Ledger {
 public:
  static constexpr Bytes kLarge = 2 * MiB;

  using Group = Entries::Group;
  struct Moment {
    Bytes total = 0;  // The total includes the allocations that were not recorded.
    double seconds_ago = 0;
    std::uint32_t phase = 0;
    Bytes most_saved = 0;       // This is the most that the activations have taken since the latest forward pass began.
    std::vector<Group> groups;  // The largest comes first.
  };
  struct Totals {
    std::uint64_t origin, count;
    Bytes bytes;
    std::uint64_t freed;
    double lifetimes;  // This sums the lifetimes, in seconds, of the allocations that were freed.
  };
  struct Levels {
    Bytes allocated, reserved;
  };
  // See mmgp_activity in api/ledger.h.
  struct Activity {
    Bytes allocated, peak_allocated, peak_reserved;
    std::uint64_t changes;
  };
  // What the framework knows an allocation to be. Without modules, only its role changes.
  struct Claim {
    Role role;
    python::Object inner, outer;
  };

  // From this size up, every allocation is recorded, even a small one, and counts in the totals.
  void set_least(Bytes least) { least_ = least; }

  // `now` holds the device's totals just after the allocation.
  void note_allocation(int device, Address address, Bytes size, Levels now, Away away = {}) noexcept;
  void note_free(int device, Address address, Bytes size, Bytes allocated) noexcept;
  // Notes that an allocation has left VRAM or has come back, which may give it another address.
  void note_move(int device, Address from, Address to, Away away) noexcept;
  // The earlier allocator's tensors are one entry, which has this size from now on.
  void note_inherited(int device, Bytes size, Levels now) noexcept;

  // Changes the origin of a live allocation, at the earlier peaks too. One that was not recorded is added if its
  // `size` is given. Returns whether the allocation is recorded now.
  bool claim(int device, Address address, const Claim& claim, Bytes size = 0);
  // Sums the allocations that have no role and are at least so many seconds old.
  Bytes unclaimed(int device, double seconds);
  // Returns the origin that an allocation by the calling thread would get.
  OriginId origin_of_caller(Bytes size);

  std::vector<int> devices() const;
  // The peaks are those since the previous call.
  Activity take_activity(int device);
  // Returns the phase's number. The first phase has 0.
  std::uint32_t begin_phase();
  // Asking for the peak of the window begins the next window.
  Moment moment(int device, When when, Bytes least);
  // Returns up to `most` single allocations of at least `least` bytes, the largest first.
  std::vector<Group> largest(int device, Bytes least, std::size_t most);
  std::vector<Totals> totals();
  void reset_totals();
  Origins::Description describe(OriginId origin);
  std::string class_name(std::uint32_t number);
  std::string describe_stack(std::uint32_t stack);

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  enum class Record { kPeakAlone, kEntry, kEntryAndTotals };
  // An allocation that is not recorded updates only these gauges, and takes no lock unless it sets a new peak.
  struct Gauges {
    void note(Levels now) {
      used.store(true, kRelaxed);
      allocated.store(now.allocated, kRelaxed);
      if (now.allocated > recent_allocated.load(kRelaxed)) recent_allocated.store(now.allocated, kRelaxed);
      if (now.reserved > recent_reserved.load(kRelaxed)) recent_reserved.store(now.reserved, kRelaxed);
    }

    std::atomic<bool> used{false};
    std::atomic<Bytes> allocated{0}, lowest_peak{0}, recent_allocated{0}, recent_reserved{0};
    SmallAllocations small;
  };
  struct Book {
    Entries entries;
    std::uint64_t changes = 0;
    Entries::Time highs_forgotten{};
    Bytes saved = 0, most_saved = 0;  // These count the activations.
    bool has_run_backward = false;    // This is since the latest forward pass.
  };

  Book& book_of(int device) MMGP_REQUIRES(mutex_) { return books_.at(static_cast<std::size_t>(device)); }
  const Origins& locked_origins() const MMGP_REQUIRES(mutex_) { return attribution_.origins; }
  Gauges& gauges_of(int device) { return gauges_.at(static_cast<std::size_t>(device)); }
  std::atomic<std::uint32_t>& small_entries_like(Address address) {
    return entries_by_hash_[(python::mix(0, raw(address)) >> 32) % entries_by_hash_.size()];
  }
  void record_allocation(int device, Address address, Bytes size, Levels now, Away away, Record record) noexcept;
  void record_free(int device, Address address, Bytes allocated) noexcept;
  void add(int device, const Entries::Entry& entry) MMGP_REQUIRES(mutex_);
  std::optional<Entries::Entry> remove(int device, Address address) MMGP_REQUIRES(mutex_);
  Totals& totals_of(OriginId origin) MMGP_REQUIRES(mutex_);
  Entries::Level level_of(int device, Bytes allocated, Entries::Time time) MMGP_REQUIRES(mutex_);
  Bytes saved_in(const Entries::Entry& entry) const MMGP_REQUIRES(mutex_);
  void raise_peaks(int device, Bytes allocated, Entries::Time time) MMGP_REQUIRES(mutex_);
  void restart_peak(int device, When which) MMGP_REQUIRES(mutex_);
  void update_lowest_peak(int device) MMGP_REQUIRES(mutex_);

  std::atomic<Bytes> least_{kLarge};
  std::array<Gauges, kMaxDevices> gauges_;
  // This counts the small entries by a hash of their addresses, so that most frees of unrecorded allocations take no
  // lock.
  std::array<std::atomic<std::uint32_t>, 1 << 12> entries_by_hash_{};
  Mutex mutex_;
  std::array<Book, kMaxDevices> books_ MMGP_GUARDED_BY(mutex_);
  Attribution attribution_ MMGP_GUARDED_BY(mutex_);
  std::vector<Totals> totals_ MMGP_GUARDED_BY(mutex_);  // The index is the OriginId.
  std::uint32_t totals_number_ MMGP_GUARDED_BY(mutex_) = 1;
  std::uint32_t phase_ MMGP_GUARDED_BY(mutex_) = 0;
};

// These two are inline because a job's other code evicts them from the processor's caches between two allocations. Most
// calls record nothing, and fetching their instructions takes longer than running them.
inline void Ledger::note_allocation(int device, Address address, Bytes size, Levels now, Away away) noexcept {
  if (static_cast<std::size_t>(device) >= gauges_.size()) return;
  Gauges& gauges = gauges_of(device);
  const bool is_wanted = size >= kLarge || gauges.small.note_allocation(Attribution::is_in_backward);
  const Record record = size >= least_.load(kRelaxed) ? Record::kEntryAndTotals
                        : is_wanted                   ? Record::kEntry
                                                      : Record::kPeakAlone;
  if (record == Record::kPeakAlone && now.allocated <= gauges.lowest_peak.load(kRelaxed)) return gauges.note(now);
  record_allocation(device, address, size, now, away, record);
}

inline void Ledger::note_free(int device, Address address, Bytes size, Bytes allocated) noexcept {
  if (static_cast<std::size_t>(device) >= gauges_.size()) return;
  if (size < kLarge) {
    Gauges& gauges = gauges_of(device);
    gauges.small.note_free();
    if (small_entries_like(address).load(kRelaxed) == 0) return gauges.allocated.store(allocated, kRelaxed);
  }
  record_free(device, address, allocated);
}

}  // namespace mmgp
