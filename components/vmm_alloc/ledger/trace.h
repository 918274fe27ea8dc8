// The lines of a trace (see docs/commands.md), kept until a writer takes them. The allocator never waits for that.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "components/vmm_alloc/core/observer.h"

namespace mmgp {

class Trace {
 public:
  explicit Trace(Bytes capacity = 256 * MiB) : capacity_(capacity) {}

  void note(const Change& change) noexcept;
  // If the writer has fallen too far behind, the last line says so, and none follows.
  std::string take();

 private:
  void write(const Change& change);
  void add_line(char kind, std::initializer_list<std::uint64_t> numbers);
  std::uint64_t number_of(StreamRef stream);
  std::uint64_t number_of(PoolId pool);

  const Bytes capacity_;
  std::mutex mutex_;
  std::string lines_;
  std::map<std::pair<int, StreamHandle>, std::uint64_t> streams_;
  std::map<PoolId, std::uint64_t> pools_;
  bool is_cut_ = false;
  bool cut_is_told_ = false;
};

}  // namespace mmgp
