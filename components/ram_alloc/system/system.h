// What the RAM allocator needs from the operating system. Every range is made of whole pages.
#pragma once

#include <chrono>
#include <memory>

#include "components/base/system_ram.h"

namespace mmgp::ram {

class System {
 public:
  using Time = std::chrono::steady_clock::time_point;

  virtual ~System() = default;

  Bytes page_size() const { return os::page_size(); }
  // Whether addresses that are only reserved count against a limit of the process.
  virtual bool rations_addresses() = 0;
  // Reserves addresses with no memory behind them. Returns an empty range on failure.
  virtual Range reserve(Bytes size) = 0;
  // Releases one whole reservation. If `unreserve`, `commit`, `decommit` or `discard` returns false, the range is
  // unchanged.
  virtual bool unreserve(Range range) = 0;
  // Makes part of one reservation usable, on huge pages where the system has them. Pages arrive at the first touch.
  virtual bool commit(Range range) = 0;
  virtual bool decommit(Range range) = 0;
  // Gives the pages back as `decommit` does, but never splits one of the system's mappings.
  virtual bool discard(Range range) = 0;

  virtual bool can_move() = 0;
  // Gives the pages of `from` other addresses. Both ranges are committed, and `from` stays so. All of `from` came from
  // one commit or one move. After a failure, the addresses at `to` may be another owner's.
  virtual bool move(Range from, Address to) = 0;

  virtual std::vector<os::RamLevel> levels() { return os::ram_levels(); }
  virtual Time now() { return std::chrono::steady_clock::now(); }
};

std::unique_ptr<System> this_system();
// Registers handlers that run around every later fork, on systems that fork. Returns false on failure.
bool watch_forks(void (*before)(), void (*in_parent)(), void (*in_child)());

inline void* pointer_to(Address address) { return reinterpret_cast<void*>(raw(address)); }
inline Address address_of(const void* pointer) { return Address{reinterpret_cast<std::uintptr_t>(pointer)}; }

}  // namespace mmgp::ram
