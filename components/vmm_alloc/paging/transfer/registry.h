// The tracked storages of all devices, the lock over the whole pager, and the way to the framework's side of a storage.
#pragma once

#include <string>
#include <unordered_map>

#include "components/vmm_alloc/core/device/allocator.h"
#include "components/vmm_alloc/paging/transfer/storage.h"

namespace mmgp::paging {

// What the pager needs of a framework. See mmgp_framework in api/vmm_alloc.h.
struct Framework {
  std::uint64_t (*address_of)(void* key);
  void* (*track)(void* key, std::uint64_t size);
  std::int32_t (*point)(void* owner, std::uint64_t address, std::int32_t is_watched);
  std::int32_t (*retain)(void* owner);
  void (*release)(void* owner);
  void (*forget)(void* owner);
  std::int32_t (*sees_operators)();
};

// A reason for which storages are fixed in place, with the line of the job at which it came up.
struct Site {
  int device;
  std::string reason;
  std::string line;
  std::uint64_t storages = 0;
  Bytes bytes = 0;
};

// Everything in paging/ is guarded by this lock, which is taken before any device's. Whoever holds it never runs
// Python, and never waits for the GIL, since a thread that has the GIL may be waiting for the lock.
class Registry {
 public:
  // Holds the lock. After that, it does what has been put off.
  class Guard {
   public:
    // The listener runs Python, which must not happen while one of Python's exceptions is on its way. So it is only
    // told before an operator, or in an allocation.
    explicit Guard(Registry& registry, bool may_tell = false);
    ~Guard();
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;

   private:
    Registry& registry_;
    const bool may_tell_;
  };

  explicit Registry(Allocator& allocator) : allocator_(allocator) {}

  void connect(const Framework& framework, std::function<std::string()> line_of_caller);
  const Framework& framework() const { return framework_; }

  // These two return null for a storage that is not tracked.
  Storage* find(const void* key) const;
  Storage* find_at(Address address) const;
  bool empty() const { return by_key_.empty(); }
  // Lists a device's storages, the oldest first.
  std::vector<std::shared_ptr<Storage>> all_on(int device) const;
  Storage& add(const void* key, std::shared_ptr<void> owner, Address block, Bytes size, StreamRef home);
  void remove(Storage& storage);

  // Keeps the framework's storage alive until the lock is next released, so that `point` may be called. It lets go of
  // the lock for a moment, and returns false if the storage is dying.
  bool retain(Storage& storage);
  // Points the framework's storage to its twin or its block, and has it watched unless an operator is using it. It
  // returns false, and changes nothing, if somebody has taken the address unannounced.
  bool point(Storage& storage, bool to_twin);
  // Counts the storage as fixed. If `is_now`, the calling thread's line is the one to blame.
  void note_fixed(Storage& storage, const char* reason, bool is_now);
  const std::vector<Site>& sites() const { return sites_; }

  // Numbers the operators of all threads.
  std::uint64_t next_number() { return ++last_number_; }
  // The listener is told later, with the lock released.
  void tell_later(Notice notice, int device, Bytes size) { notices_.push_back({notice, device, size}); }

 private:
  struct Pending {
    Notice notice;
    int device;
    Bytes size;
  };

  Allocator& allocator_;
  Framework framework_{};
  std::function<std::string()> line_of_caller_;
  std::mutex mutex_;
  std::unordered_map<const void*, std::shared_ptr<Storage>> by_key_;
  std::unordered_map<Address, std::shared_ptr<Storage>> by_address_;
  std::uint64_t last_serial_ = 0;
  std::uint64_t last_number_ = 0;
  std::vector<Site> sites_;
  std::map<std::tuple<int, std::string, std::string>, std::size_t> site_numbers_;
  std::vector<std::shared_ptr<void>> to_release_;
  std::vector<Pending> notices_;
};

}  // namespace mmgp::paging
