#include "components/vmm_alloc/core/pool/segments.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

// Users' allocators are written for PyTorch's own, which asks for multiples of 2 MiB.
Bytes Segments::size_for(Bytes block) const { return source_ ? round_up(block, 2 * MiB) : block; }

void Segments::add(Range range, Arena& arena, std::uint64_t serial, std::unique_ptr<PinnedBlock> pinned) {
  const auto next = by_end_.upper_bound(range.begin);
  if (next != by_end_.end() && next->second.range.overlaps(range)) {
    throw std::runtime_error("a pool's allocator gave out the same memory twice");
  }
  Segment& segment = by_end_[range.end];
  segment.range = range;
  segment.arena = &arena;
  segment.serial = serial;
  segment.pinned = std::move(pinned);
  segment.free.add(range);
}

std::optional<Range> Segments::take(const Arena& arena, Bytes size) {
  Segment* chosen = nullptr;
  Range best;
  for (auto& [end, segment] : by_end_) {
    if (segment.arena != &arena || segment.free.total() < size) continue;
    if (!splits_ && (!segment.unused() || segment.range.size() > 2 * size_for(size))) continue;
    const auto run = segment.free.best_fit(size);
    if (!run || (chosen && run->range.size() >= best.size())) continue;
    chosen = &segment;
    best = run->range;
  }
  if (!chosen) return std::nullopt;
  chosen->free.take(Range::of(best.begin, size));
  return Range::of(best.begin, size);
}

bool Segments::take_at(const Arena& arena, Range range) {
  const auto at = by_end_.upper_bound(range.begin);
  if (at == by_end_.end() || at->second.arena != &arena || !at->second.free.contains(range)) return false;
  at->second.free.take(range);
  return true;
}

void Segments::give_back(Range range) {
  const auto at = by_end_.upper_bound(range.begin);
  MMGP_CHECK(at != by_end_.end() && at->second.range.contains(range));
  at->second.free.add(range);
}

std::vector<Range> Segments::remove_unused() {
  std::vector<Range> removed;
  for (auto at = by_end_.begin(); at != by_end_.end();) {
    if (at->second.unused()) removed.push_back(at->second.range);
    at = at->second.unused() ? by_end_.erase(at) : std::next(at);
  }
  return removed;
}

}  // namespace mmgp
