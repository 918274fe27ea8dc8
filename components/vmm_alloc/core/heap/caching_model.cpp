#include "components/vmm_alloc/core/heap/caching_model.h"

#include <vector>

namespace mmgp {
namespace {

// These are the numbers of PyTorch's default allocator.
constexpr Bytes kLargestSmallSize = MiB;
constexpr Bytes kSegmentUnit = 2 * MiB;
constexpr Bytes kSharedSegment = 20 * MiB;

Bytes segment_for(Bytes size) {
  return size > kLargestSmallSize && size < kSharedSegment / 2 ? kSharedSegment : round_up(size, kSegmentUnit);
}

}  // namespace

Bytes CachingModel::allocate(Owner owner, Address name, Bytes size) {
  FreeRuns& free = runs_for(owner, size);
  const auto cached = free.best_fit(size);
  const Range run = cached ? cached->range : free.add(new_segment(segment_for(size)));
  const bool is_split = size <= kLargestSmallSize || run.size() - size > kLargestSmallSize;
  free.take(blocks_[name] = is_split ? Range::of(run.begin, size) : run);
  const Bytes added = cached ? 0 : run.size();
  held_ += added;
  return added;
}

void CachingModel::free(Owner owner, Address name, Bytes size) {
  const auto block = blocks_.extract(name);
  runs_for(owner, size).add(block ? block.mapped() : place_of_earlier(owner, size));
}

// Blocks that share segments are taken to have lain side by side in the order of their frees, which is the best case.
Range CachingModel::place_of_earlier(Owner owner, Bytes size) {
  if (segment_for(size) != kSharedSegment) return new_segment(size);
  Range& rest = rests_[owner];
  if (rest.size() < size) rest = new_segment(kSharedSegment);
  rest.begin = rest.begin + size;
  return {rest.begin - size, rest.begin};
}

std::size_t CachingModel::empty_cache() {
  const std::size_t before = segments_.size();
  for (auto& [owner, free] : free_) {
    std::vector<Range> unused;
    free.largest_first([&](Run run) {
      const auto segment = segments_.find(run.range.begin);
      if (segment != segments_.end() && segment->second == run.range.size()) unused.push_back(run.range);
      return true;
    });
    for (const Range segment : unused) {
      free.take(segment);
      segments_.erase(segment.begin);
      held_ = excess(held_, segment.size());
    }
  }
  return before - segments_.size();
}

FreeRuns& CachingModel::runs_for(Owner owner, Bytes size) { return free_[{owner, size <= kLargestSmallSize}]; }

// The gap before it keeps segments from joining.
Range CachingModel::new_segment(Bytes size) {
  const Range segment = Range::of(next_ + 1, size);
  next_ = segment.end;
  segments_[segment.begin] = size;
  return segment;
}

}  // namespace mmgp
