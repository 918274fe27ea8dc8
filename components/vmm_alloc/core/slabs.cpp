#include "components/vmm_alloc/core/slabs.h"

#include <utility>

namespace mmgp {

std::optional<Extent> Slabs::take(Bytes size) {
  const auto run = free_.best_fit(size);
  if (!run) return std::nullopt;
  free_.take(Range::of(run->range.begin, size));
  const std::size_t slot = slot_of(run->range.begin);
  if (slot == 0) has_spare_ = false;
  return Extent{{Range::of(slots_[slot].range.begin + (run->range.begin - span_of(slot).begin), size)}, slot};
}

std::optional<Extent> Slabs::take_at(Range range) {
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    if (!range_of(slot).contains(range)) continue;
    const Range made_up = Range::of(span_of(slot).begin + (range.begin - range_of(slot).begin), range.size());
    if (!free_.contains(made_up)) break;
    free_.take(made_up);
    if (slot == 0) has_spare_ = false;
    return Extent{{range}, slot};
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
  const Range range = extent.place.range;
  const Range span = span_of(extent.slab);
  const Range run = free_.add(Range::of(span.begin + (range.begin - slots_[extent.slab].range.begin), range.size()));
  if (run.size() < kSlabSize) return std::nullopt;
  if (extent.slab != 0) return remove(extent.slab);
  has_spare_ = true;
  return std::nullopt;
}

std::optional<Place> Slabs::drop_spare() {
  return std::exchange(has_spare_, false) ? std::optional(remove(0)) : std::nullopt;
}

Place Slabs::remove(std::size_t slot) {
  free_.take(span_of(slot));
  vacant_.insert(slot);
  return std::exchange(slots_[slot], {});
}

}  // namespace mmgp
