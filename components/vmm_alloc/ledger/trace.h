// The lines of a trace (see docs/commands.md), kept until a writer takes them. The allocator never waits for that.
#pragma once

#include <map>
#include <string>

#include "components/base/mutex.h"
#include "components/vmm_alloc/core/pool/observer.h"

namespace mmgp {

class Trace {
 public:
  explicit Trace(Bytes capacity = 256 * MiB) : capacity_(capacity) {}

  void note(const Change& change) noexcept;
  // Takes the lines so far. If the writer has fallen too far behind, the last line is "cut" and the trace ends there.
  std::string take();

 private:
  void write(const Change& change) MMGP_REQUIRES(mutex_);
  void add_line(char kind, std::initializer_list<std::uint64_t> numbers) MMGP_REQUIRES(mutex_);
  std::uint64_t number_of(StreamRef stream) MMGP_REQUIRES(mutex_);
  std::uint64_t number_of(PoolId pool) MMGP_REQUIRES(mutex_);

  const Bytes capacity_;
  Mutex mutex_;
  std::string lines_ MMGP_GUARDED_BY(mutex_);
  std::map<std::pair<int, StreamHandle>, std::uint64_t> streams_ MMGP_GUARDED_BY(mutex_);
  std::map<PoolId, std::uint64_t> pools_ MMGP_GUARDED_BY(mutex_);
  bool is_cut_ MMGP_GUARDED_BY(mutex_) = false;
  bool cut_is_told_ MMGP_GUARDED_BY(mutex_) = false;
};

}  // namespace mmgp
