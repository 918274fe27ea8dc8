// The one account of pinned RAM: spilled pages, sleeping regions and pinned tensors, by owner.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "components/vmm_alloc/driver/driver.h"

namespace mmgp {

struct RamShort : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Ram {
 public:
  // Empties another cache of RAM, and returns its bytes. It may be called under any of the allocator's locks.
  using Relief = std::uint64_t (*)();

  struct Holding {
    std::uint64_t blocks = 0;
    Bytes bytes = 0;
  };

  // Throws RamShort where `require` does.
  class Claim {
   public:
    Claim(Ram& ram, Driver& driver, std::string owner, Bytes bytes);
    ~Claim();
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;

   private:
    Ram& ram_;
    const std::string owner_;
    const Bytes bytes_;
  };

  // Throws RamShort if so many more bytes would leave less than a tenth of the RAM, or 4 GiB, available. The system's
  // figure covers other processes, so whoever asks before each few pages keeps one margin with them.
  void keep_margin(Driver& driver, Bytes bytes, Bytes held = 0) const;
  // The same, and also if they would exceed the cap.
  void require(Driver& driver, Bytes bytes);
  // It is called before any refusal for lack of RAM.
  void set_relief(Relief relief) { relief_ = relief; }
  // True if another try is worthwhile. That it freed nothing says little: another thread may just have called it.
  bool relieve() const;
  // 0 is no cap. What is pinned already stays.
  void set_cap(Bytes cap);
  std::map<std::string, Holding> by_owner();

 private:
  void keep_cap(Bytes bytes) const;

  std::mutex mutex_;
  Bytes cap_ = 0;
  std::atomic<Bytes> total_{0};
  std::atomic<Relief> relief_{nullptr};
  std::map<std::string, Holding> holdings_;
};

}  // namespace mmgp
