// One stream's small blocks, packed into slabs so that they do not pin pages all over the heap.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "components/vmm_alloc/core/vm/views.h"

namespace mmgp {

constexpr Bytes kLargestSmallBlock = 1 * MiB;
constexpr Bytes kSlabSize = 2 * MiB;

// The bytes of one block. A small one lies in a slab, and its place has no view even if the slab's has.
struct Extent {
  static constexpr std::size_t kNoSlab = ~std::size_t{0};

  Place place;
  std::size_t slab = kNoSlab;

  bool small() const { return slab != kNoSlab; }
};

// An empty slab goes back at once, except the first. So the slabs depend on the live blocks and not on the past,
// which lets a loop repeat itself (see placement_cache.h).
class Slabs {
 public:
  std::optional<Extent> take(Bytes size);
  std::optional<Extent> take_at(Range range);
  void add(Place slab);
  // Returns the block's slab if that is to go back to the heap.
  std::optional<Place> give_back(const Extent& extent);
  // Gives up the first slab, if it is empty.
  std::optional<Place> drop_spare();

  bool has_spare() const { return has_spare_; }
  std::size_t count() const { return slots_.size() - vacant_.size(); }
  const FreeRuns& free() const { return free_; }

  Range range_of(std::size_t slot) const { return slots_[slot].range; }
  View* view_of(std::size_t slot) const { return slots_[slot].view; }

  // Calls `visit(run, slab)`.
  template <class Visit>
  void for_each_free(Visit visit) const {
    free_.largest_first([&](Run run) {
      const std::size_t slot = slot_of(run.range.begin);
      visit(to_real(slot, run.range), range_of(slot));
      return true;
    });
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Place& slab : slots_) {
      if (!slab.range.empty()) visit(slab);
    }
  }

 private:
  // `free_` counts in made-up addresses, with a gap after each slot, so that no run spans two slabs.
  static Range span_of(std::size_t slot) { return Range::of(Address{slot * 2 * kSlabSize}, kSlabSize); }
  static std::size_t slot_of(Address made_up) { return raw(made_up) / (2 * kSlabSize); }
  Range to_real(std::size_t slot, Range made_up) const {
    return Range::of(range_of(slot).begin + (made_up.begin - span_of(slot).begin), made_up.size());
  }
  Range to_made_up(std::size_t slot, Range real) const {
    return Range::of(span_of(slot).begin + (real.begin - range_of(slot).begin), real.size());
  }
  Extent occupy(Range made_up);
  Place remove(std::size_t slot);

  FreeRuns free_;
  std::vector<Place> slots_;
  std::set<std::size_t> vacant_;
  bool has_spare_ = false;
};

}  // namespace mmgp
