// A set of free addresses, as maximal runs that can be found by address and by size.
#pragma once

#include <map>
#include <optional>
#include <utility>

#include "components/vmm_alloc/core/spare_nodes.h"
#include "components/vmm_alloc/driver/units.h"

namespace mmgp {

// A stretch of a stream's history (see timeline.h). Epoch 0 has always passed.
using Epoch = std::uint64_t;

struct Run {
  Range range;
  Epoch epoch = 0;  // The latest in which any of its bytes was in use.
};

class FreeRuns {
 public:
  // None of `range` may be free already. Returns the run that it has become a part of.
  Range add(Range range, Epoch epoch = 0);
  // All of `range` must be free.
  void take(Range range);

  std::optional<Run> run_at(Address address) const;
  bool contains(Range range) const;
  // The smallest run of at least `size`, and among equals the lowest.
  std::optional<Run> best_fit(Bytes size) const;

  // Visits runs from the largest down for as long as `visit` returns true. It must not change the set.
  template <class Visit>
  void largest_first(Visit visit) const {
    for (auto at = by_size_.rbegin(); at != by_size_.rend() && visit(run_of(*at)); ++at) {
    }
  }
  // The same, from the smallest run of at least `size` up.
  template <class Visit>
  void smallest_first(Bytes size, Visit visit) const {
    for (auto at = by_size_.lower_bound({size, Address{}}); at != by_size_.end() && visit(run_of(*at)); ++at) {
    }
  }

  Bytes total() const { return total_; }
  std::size_t count() const { return by_end_.size(); }
  void validate() const;

 private:
  using BySize = std::map<std::pair<Bytes, Address>, Epoch>;  // Keyed by size and end.
  using ByEnd = std::map<Address, BySize::iterator>;

  static Run run_of(const BySize::value_type& entry) {
    const auto [size, end] = entry.first;
    return {{end - size, end}, entry.second};
  }
  void insert(ByEnd::iterator before, Run run);
  void move_begin(ByEnd::iterator at, Address begin, Epoch epoch);
  ByEnd::iterator erase(ByEnd::iterator at);

  BySize by_size_;
  ByEnd by_end_;
  SpareNodes<BySize> spare_sizes_;
  SpareNodes<ByEnd> spare_ends_;
  Bytes total_ = 0;
};

}  // namespace mmgp
