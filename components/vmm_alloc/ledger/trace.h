// The lines of a trace (see docs/commands.md), kept until a writer takes them. The allocator never waits for that.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "components/base/mutex.h"
#include "components/vmm_alloc/core/pool/observer.h"

namespace mmgp {

class Trace {
 public:
  explicit Trace(Bytes capacity = 256 * MiB) : capacity_(capacity) {}

  void note(const Change& change) noexcept;
  // Adds one of the pager's lines. Unless `block` is 0, the line starts with the ID of the tensor at that address.
  void note(char kind, Address block, std::initializer_list<std::uint64_t> numbers) noexcept;
  // Takes the lines so far. If the writer has fallen too far behind, the last line is "cut" and the trace ends there.
  std::string take();

 private:
  template <class Write>
  void append(Write write) noexcept;
  void write(const Change& change) MMGP_REQUIRES(mutex_);
  std::uint64_t id_at(Address address) const MMGP_REQUIRES(mutex_);
  void rename(Address from, Address to) MMGP_REQUIRES(mutex_);
  void add_line(char kind, std::initializer_list<std::uint64_t> numbers, std::uint64_t id = 0) MMGP_REQUIRES(mutex_);
  std::uint64_t number_of(StreamRef stream) MMGP_REQUIRES(mutex_);
  std::uint64_t number_of(PoolId pool) MMGP_REQUIRES(mutex_);

  const Bytes capacity_;
  Mutex mutex_;
  std::string lines_ MMGP_GUARDED_BY(mutex_);
  std::map<std::pair<int, StreamHandle>, std::uint64_t> streams_ MMGP_GUARDED_BY(mutex_);
  std::map<PoolId, std::uint64_t> pools_ MMGP_GUARDED_BY(mutex_);
  // A tensor's ID is its first address. These two hold the live tensors for which that is not the present one.
  std::unordered_map<Address, std::uint64_t> other_ids_ MMGP_GUARDED_BY(mutex_);
  std::unordered_set<std::uint64_t> taken_ids_ MMGP_GUARDED_BY(mutex_);
  std::uint64_t last_odd_id_ MMGP_GUARDED_BY(mutex_) = 1;  // If a tensor's address is taken, its ID is an odd number.
  bool is_cut_ MMGP_GUARDED_BY(mutex_) = false;
  bool cut_is_told_ MMGP_GUARDED_BY(mutex_) = false;
};

}  // namespace mmgp
