#include "components/vmm_alloc/core/heap/slabs.h"

#include <utility>

namespace mmgp {

std::optional<Extent> Slabs::take(Bytes size) {
  const auto run = free_.best_fit(size);
  return run ? std::optional(occupy(Range::of(run->range.begin, size))) : std::nullopt;
}

std::optional<Extent> Slabs::take_at(Range range) {
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    if (range_of(slot).contains(range) && free_.contains(to_made_up(slot, range)))
      return occupy(to_made_up(slot, range));
  }
  return std::nullopt;
}

void Slabs::add(Place slab) {
  std::size_t slot = slots_.size();
  if (vacant_.empty()) {
    slots_.emplace_back();
  } else {
    slot = vacant_.extract(vacant_.begin()).value();
  }
  slots_[slot] = slab;
  free_.add(span_of(slot));
  if (slot == 0) has_spare_ = true;
}

std::optional<Place> Slabs::give_back(const Extent& extent) {
  const Range run = free_.add(to_made_up(extent.slab, extent.place.range));
  if (run.size() < kSlabSize) return std::nullopt;
  if (extent.slab != 0) return remove(extent.slab);
  has_spare_ = true;
  return std::nullopt;
}

std::optional<Place> Slabs::drop_spare() {
  return std::exchange(has_spare_, false) ? std::optional(remove(0)) : std::nullopt;
}

Extent Slabs::occupy(Range made_up) {
  free_.take(made_up);
  const std::size_t slot = slot_of(made_up.begin);
  if (slot == 0) has_spare_ = false;
  return {{to_real(slot, made_up)}, slot};
}

Place Slabs::remove(std::size_t slot) {
  free_.take(span_of(slot));
  vacant_.insert(slot);
  return std::exchange(slots_[slot], {});
}

}  // namespace mmgp
