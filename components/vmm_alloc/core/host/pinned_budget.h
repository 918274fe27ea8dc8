// The one account of pinned RAM: spilled pages, sleeping regions and pinned tensors, by owner.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>

#include "components/base/mutex.h"
#include "components/vmm_alloc/driver/driver.h"

namespace mmgp {

struct RamShort : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class PinnedBudget {
 public:
  // Empties another cache of RAM, and returns its bytes. It may be called under any of the allocator's locks.
  using ReclaimHook = std::uint64_t (*)();

  // The framework's own pinned tensors have this owner. The cap is not for them.
  static constexpr const char* kFramework = "pin_memory";

  struct Holding {
    std::uint64_t blocks = 0;
    Bytes bytes = 0;
  };

  // Counts bytes as pinned while it lives. Its constructor throws RamShort where `require` would.
  class Claim {
   public:
    Claim(PinnedBudget& ram, Driver& driver, std::string owner, Bytes bytes);
    ~Claim();
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;

   private:
    PinnedBudget& ram_;
    const std::string owner_;
    const Bytes bytes_;
  };

  // Throws RamShort if so many more bytes would leave less than a tenth of the RAM, or 4 GiB, available. The system's
  // figure covers other processes, so whoever asks before each few pages keeps one margin with them.
  void keep_margin(Driver& driver, Bytes bytes, bool are_unclaimed = false) const;
  // Throws RamShort if so many more bytes would break the margin or exceed the cap.
  void require(Driver& driver, Bytes bytes);
  // The hook is called before any refusal for lack of RAM.
  void set_reclaim_hook(ReclaimHook hook) { reclaim_hook_ = hook; }
  // The same, for the cache behind those tensors. It can be removed by its key.
  void set_cache(const void* key, std::function<void()> release);
  // Calls the hooks, and returns true if there is one. Even if it freed nothing, another try is worthwhile, because
  // another thread may just have called it.
  bool reclaim() const;
  // A cap of 0 means that there is none. What is pinned already stays.
  void set_cap(Bytes cap);
  std::map<std::string, Holding> by_owner();

 private:
  void keep_cap(Bytes bytes) const MMGP_REQUIRES(mutex_);

  Mutex mutex_;
  Bytes cap_ MMGP_GUARDED_BY(mutex_) = 0;
  Bytes uncapped_ MMGP_GUARDED_BY(mutex_) = 0;
  mutable Mutex caches_mutex_;  // It is held while they release, and is taken before all of their locks.
  std::map<const void*, std::function<void()>> caches_ MMGP_GUARDED_BY(caches_mutex_);
  std::atomic<Bytes> total_{0};
  std::atomic<ReclaimHook> reclaim_hook_{nullptr};
  std::map<std::string, Holding> holdings_ MMGP_GUARDED_BY(mutex_);
};

}  // namespace mmgp
