// The RAM allocator: its lock, its live blocks, and when the cache goes back. It has no thread of its own.
#pragma once

#include <atomic>
#include <unordered_map>

#include "components/base/mutex.h"
#include "components/ram_alloc/core/heap.h"
#include "components/ram_alloc/core/notices.h"

namespace mmgp::ram {

struct Settings {
  Bytes least = MiB;         // Smaller requests are left to the previous CPU allocator.
  std::optional<Bytes> cap;  // This caps the cache. The default is 5% of the RAM, and at most 2 GiB.
  // The cache is released when less RAM than this is available. The default is RamLevel::margin plus the cap.
  std::optional<Bytes> pressure;
  Bytes overread = 0;  // This many bytes after a block's end are readable.
};

struct Counters {
  Bytes live = 0;
  Bytes cached = 0;
  Bytes peak = 0;  // This is the peak of `live`.
  Bytes released_bytes = 0;
  Bytes reserved = 0;
  Bytes cache_cap = 0;
  std::uint64_t allocations = 0;
  std::uint64_t hits = 0;  // This counts the allocations that needed no new page.
  std::uint64_t fresh = 0;
  std::uint64_t remaps = 0;  // This counts the allocations for which cached pages were moved.
  std::uint64_t trims = 0;
  std::uint64_t releases = 0;
  std::uint64_t fallbacks = 0;
};

// Any thread may call any method. The allocator starts disabled.
class Allocator {
 public:
  explicit Allocator(System& system) : system_(system), page_(system.page_size()), heap_(system) {}

  void configure(const Settings& settings);
  // While the allocator is disabled, it wants no request and caches nothing.
  void set_enabled(bool enabled);
  bool enabled() const { return least_wanted_.load(std::memory_order_relaxed) != kNever; }

  // Says, without taking the lock, whether this allocator should serve a request of this size.
  bool wants(Bytes size) const { return size >= least_wanted_.load(std::memory_order_relaxed) && size != kNever; }
  // Returns null if the system refuses the memory.
  void* allocate(Bytes size) noexcept;
  bool owns(const void* pointer);
  // `pointer` must be a live block of this allocator.
  void free(void* pointer) noexcept;

  // These two empty the cache, and return the number of bytes that went back to the system.
  Bytes release();
  Bytes release_for_pinning();
  // Gives the cache back if RAM is short, as `allocate` and `free` do. It never waits for the lock.
  void check_pressure();

  // A watcher is called under the allocator's lock. `change` is a block's size in bytes, rounded up to whole pages and
  // negated for a free.
  using Watcher = void (*)(void* context, std::uint64_t address, std::int64_t change, Bytes live);
  void set_watcher(Watcher watcher, void* context);

  Counters counters();
  void reset_peak();
  std::optional<Notice> take_notice();
  void validate();

  // The lock is held across a fork. The analysis cannot follow it from one of these handlers to the next.
  void before_fork() MMGP_UNCHECKED_LOCKS { mutex_.lock(); }
  void after_fork_in_parent() MMGP_UNCHECKED_LOCKS { mutex_.unlock(); }
  void after_fork_in_child() MMGP_UNCHECKED_LOCKS;

 private:
  static constexpr Bytes kNever = ~Bytes{0};

  struct Block {
    Bytes size = 0;
    Bytes counted = 0;  // This size leaves out a page that only Settings::overread needs.
  };

  template <class Action>
  void with_heap(Action action) noexcept MMGP_REQUIRES(mutex_);
  Bytes cap_now() MMGP_REQUIRES(mutex_);
  bool is_ram_short() noexcept MMGP_REQUIRES(mutex_);
  void trim() noexcept MMGP_REQUIRES(mutex_);
  Bytes shrink_to(Bytes most) MMGP_REQUIRES(mutex_);

  System& system_;
  const Bytes page_;
  std::atomic<Bytes> least_wanted_{kNever};
  Mutex mutex_;
  Settings settings_ MMGP_GUARDED_BY(mutex_);
  Bytes machine_ram_ MMGP_GUARDED_BY(mutex_) = kNever;
  Heap heap_ MMGP_GUARDED_BY(mutex_);
  bool heap_is_sound_ MMGP_GUARDED_BY(mutex_) = true;
  std::unordered_map<Address, Block> blocks_ MMGP_GUARDED_BY(mutex_);
  Bytes in_blocks_ MMGP_GUARDED_BY(mutex_) = 0;
  Counters counters_ MMGP_GUARDED_BY(mutex_);
  Notices notices_ MMGP_GUARDED_BY(mutex_);
  Watcher watcher_ MMGP_GUARDED_BY(mutex_) = nullptr;
  void* watcher_context_ MMGP_GUARDED_BY(mutex_) = nullptr;
  bool under_pressure_ MMGP_GUARDED_BY(mutex_) = false;
  std::uint64_t allocations_at_look_ MMGP_GUARDED_BY(mutex_) = 0;
  System::Time next_look_ MMGP_GUARDED_BY(mutex_) = System::Time::min();
};

}  // namespace mmgp::ram
