// Works out what a caching allocator such as PyTorch's default would hold. It has no memory of its own.
//
// It keeps segments, never joins two, and gives a block the best fit among those of the block's stream.
#pragma once

#include <map>
#include <unordered_map>

#include "components/base/free_runs.h"

namespace mmgp {

class CachingModel {
 public:
  // Stands for a stream, or for anything else that has segments of its own.
  using Owner = const void*;

  // `held` is what the blocks take that are live already.
  explicit CachingModel(Bytes held = 0) : held_(held) {}

  // The caller's address for the block names it. Returns the size of the segment that had to be added, or 0.
  Bytes allocate(Owner owner, Address name, Bytes size);
  void free(Owner owner, Address name, Bytes size);
  // Drops the segments that hold no block, and returns how many they were.
  std::size_t empty_cache();

  Bytes held() const { return held_; }

 private:
  FreeRuns& runs_for(Owner owner, Bytes size);
  Range place_of_earlier(Owner owner, Bytes size);
  Range new_segment(Bytes size);

  std::map<std::pair<Owner, bool>, FreeRuns> free_;  // Small blocks have segments apart from the others.
  std::unordered_map<Address, Range> blocks_;
  std::map<Address, Bytes> segments_;
  std::map<Owner, Range> rests_;  // The next earlier block that is freed is put here.
  Address next_{};
  Bytes held_;
};

}  // namespace mmgp
