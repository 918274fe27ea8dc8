// The one account of pinned RAM: spilled pages, sleeping regions and pinned tensors, by owner.
#pragma once

#include <atomic>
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
  void keep_margin(Driver& driver, Bytes bytes, Bytes held = 0) const;
  // Throws RamShort if so many more bytes would break the margin or exceed the cap.
  void require(Driver& driver, Bytes bytes);
  // The hook is called before any refusal for lack of RAM.
  void set_reclaim_hook(ReclaimHook hook) { reclaim_hook_ = hook; }
  // Calls the hook, and returns true if there is one. Even if it freed nothing, another try is worthwhile, because
  // another thread may just have called it.
  bool reclaim() const;
  // A cap of 0 means that there is none. What is pinned already stays.
  void set_cap(Bytes cap);
  std::map<std::string, Holding> by_owner();

 private:
  void keep_cap(Bytes bytes) const MMGP_REQUIRES(mutex_);

  Mutex mutex_;
  Bytes cap_ MMGP_GUARDED_BY(mutex_) = 0;
  std::atomic<Bytes> total_{0};
  std::atomic<ReclaimHook> reclaim_hook_{nullptr};
  std::map<std::string, Holding> holdings_ MMGP_GUARDED_BY(mutex_);
};

}  // namespace mmgp
