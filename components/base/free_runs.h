// A set of free addresses, as maximal runs that can be found by address and by size.
#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "components/base/spare_nodes.h"
#include "components/base/units.h"

namespace mmgp {

// A stretch of the history of a GPU's work (see vmm_alloc/core/streams/timeline.h). Epoch 0 has always passed.
using Epoch = std::uint64_t;

struct Run {
  Range range;
  Epoch epoch = 0;  // This is the latest epoch in which any byte of the run was in use.
};

class FreeRuns {
 public:
  // None of `range` may be free already. Returns the run that it has become a part of.
  Range add(Range range, Epoch epoch = 0);
  // All of `range` must be free.
  void take(Range range);
  // Takes whatever is free in `range`.
  std::vector<Run> take_all_in(Range range);

  std::optional<Run> run_at(Address address) const;
  // Returns the highest run that ends at or before this address.
  std::optional<Run> last_run_before(Address end) const;
  bool contains(Range range) const;
  // Returns the smallest run of at least `size` bytes, and among equals the one with the lowest address.
  std::optional<Run> best_fit(Bytes size) const;

  // Visits runs from the largest down for as long as `visit` returns true. It must not change the set.
  template <class Visit>
  void largest_first(Visit visit) const {
    rank_all();
    for (auto at = by_size_.rbegin(); at != by_size_.rend() && visit(*at->second); ++at) {
    }
  }

  // Visits runs of at least `least` bytes from the smallest up, for as long as `visit` returns true. It must not change
  // the set.
  template <class Visit>
  void smallest_first(Bytes least, Visit visit) const {
    rank_all();
    for (auto at = by_size_.lower_bound({least, Address{}}); at != by_size_.end() && visit(*at->second); ++at) {
    }
  }

  // Returns the runs that have been made or changed since the last call, some of which may have changed again. It
  // returns nothing at the first call, and if there were more of them than there are runs.
  std::optional<std::vector<Range>> take_journal() const;
  // So many runs have changed since the last search by size, which the next one must first sort in.
  std::size_t backlog() const { return unranked_.size(); }

  Bytes total() const { return total_; }
  std::size_t count() const { return by_end_.size(); }
  void validate() const;

 private:
  static constexpr std::size_t kRanked = ~std::size_t{0};

  using BySize = std::map<std::pair<Bytes, Address>, const Run*>;  // The key is a run's size and its end address.
  struct Entry {
    Run run;
    BySize::iterator rank;
    std::size_t unranked_at = kRanked;
  };
  using ByEnd = std::map<Address, Entry>;

  void insert(ByEnd::iterator before, Run run);
  void move_begin(Entry& entry, Address begin, Epoch epoch);
  ByEnd::iterator erase(ByEnd::iterator at);
  void rank_all() const;

  ByEnd by_end_;
  SpareNodes<ByEnd> spare_ends_;
  // A run that has changed is ranked only when somebody searches by size or takes the journal, which a loop whose
  // placements are cached never does. So even the const methods need their owner's lock.
  mutable BySize by_size_;
  mutable std::vector<Entry*> unranked_;
  mutable SpareNodes<BySize> spare_sizes_;
  mutable std::optional<std::vector<Range>> journal_;
  Bytes total_ = 0;
};

}  // namespace mmgp
