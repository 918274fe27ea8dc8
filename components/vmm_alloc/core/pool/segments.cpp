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
  enter(segment, true);
}

void Segments::forbid_splitting() {
  for (const auto& [end, segment] : by_end_) enter(segment, false);
  splits_ = false;
  for (const auto& [end, segment] : by_end_) enter(segment, true);
}

std::optional<Range> Segments::take(const Arena& arena, Bytes size) {
  const auto found = by_room_.lower_bound({&arena, size, Address{}});
  if (found == by_room_.end()) return std::nullopt;
  const auto [owner, room, end] = *found;
  if (owner != &arena || (!splits_ && room > 2 * size_for(size))) return std::nullopt;
  Segment& segment = by_end_.at(end);
  const Range range = Range::of(segment.free.best_fit(size).value_or(Run{}).range.begin, size);
  take_from(segment, range);
  return range;
}

bool Segments::take_at(const Arena& arena, Range range) {
  const auto at = by_end_.upper_bound(range.begin);
  if (at == by_end_.end() || at->second.arena != &arena || !at->second.free.contains(range)) return false;
  take_from(at->second, range);
  return true;
}

void Segments::give_back(Range range) {
  const auto at = by_end_.upper_bound(range.begin);
  MMGP_CHECK(at != by_end_.end() && at->second.range.contains(range));
  enter(at->second, false);
  at->second.free.add(range);
  enter(at->second, true);
}

std::vector<Range> Segments::remove_unused() {
  std::vector<Range> removed;
  for (auto at = by_end_.begin(); at != by_end_.end();) {
    if (!at->second.unused()) {
      ++at;
      continue;
    }
    removed.push_back(at->second.range);
    enter(at->second, false);
    at = by_end_.erase(at);
  }
  return removed;
}

void Segments::enter(const Segment& segment, bool is_in) {
  const auto count = [&](std::uint64_t& total, std::uint64_t part) { total = is_in ? total + part : total - part; };
  const bool is_unused = segment.unused();
  count(totals_.segments, 1);
  count(totals_.unused, is_unused ? 1 : 0);
  count(totals_.bytes, segment.range.size());
  count(totals_.used, segment.range.size() - segment.free.total());
  count(totals_.stranded_runs, is_unused ? 0 : segment.free.count());
  count(totals_.stranded, is_unused ? 0 : segment.free.total());
  if (!splits_ && !is_unused) return;
  segment.free.largest_first([&](Run run) {
    const std::tuple<const Arena*, Bytes, Address> key{segment.arena, run.range.size(), segment.range.end};
    if (is_in) {
      by_room_.insert(key);
    } else {
      by_room_.erase(key);
    }
    return false;
  });
}

void Segments::take_from(Segment& segment, Range range) {
  enter(segment, false);
  segment.free.take(range);
  enter(segment, true);
}

}  // namespace mmgp
