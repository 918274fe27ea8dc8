#include "components/vmm_alloc/core/host/pinned_heap.h"

namespace mmgp {
namespace {

constexpr Bytes kPage = 4 * KiB;
constexpr Bytes kSmallAlignment = 512;
constexpr Bytes kAlwaysWholePages = 256 * KiB;  // From this size up, rounding to pages costs less than 2%.
constexpr Bytes kLeastSharedChunk = MiB;
constexpr Bytes kLargestSharedChunk = 64 * MiB;
constexpr Bytes kHeldForEachSharedChunk = 64;
// Unless a chunk is small enough to be shared, a block does not go into one of over so many times its size. It might
// keep all of that for good.
constexpr Bytes kLargestSplit = 4;

bool takes_whole_pages(Bytes size) { return size >= kAlwaysWholePages || size % kPage == 0; }
Bytes rounded(Bytes size) { return round_up(size, takes_whole_pages(size) ? kPage : kSmallAlignment); }

}  // namespace

std::optional<PinnedHeap::Block> PinnedHeap::take(Bytes size) {
  const Bytes block = rounded(size);
  const bool has_whole_pages = takes_whole_pages(size);
  if (last_freed_ && last_freed_->place.size() == block &&
      (!has_whole_pages || raw(last_freed_->on_host) % kPage == 0)) {
    note_taken(block);
    return std::exchange(last_freed_, std::nullopt);
  }
  merge_last_freed();
  const Bytes largest_chunk = std::max(kLargestSplit * size, kLargestSharedChunk);
  Chunks::iterator chunk;
  std::optional<Range> found;
  free_[has_whole_pages].smallest_first(block, [&](Run run) {
    chunk = chunk_at(run.range.begin);
    if (chunk->second.size <= largest_chunk) found = run.range;
    return !found && run.range.size() <= largest_chunk;
  });
  if (!found) return std::nullopt;
  return take_from(chunk, *found, block);
}

void PinnedHeap::give_back(const Block& block) {
  merge_last_freed();
  last_freed_ = block;
  stats_.blocks.remove(1);
  stats_.bytes.remove(block.place.size());
}

// Small blocks share a chunk that holds a whole number of them. If an empty chunk has been a little too small twice in
// a row, the sizes vary, and a quarter more spares the next ones from pinning.
PinnedHeap::Chunk PinnedHeap::plan_chunk(Bytes size) {
  const Bytes block = rounded(size);
  const bool has_whole_pages = takes_whole_pages(size);
  bool varies = false;
  free_[has_whole_pages].smallest_first(block / 2, [&](Run run) {
    const auto chunk = chunks_.find(run.range.begin);
    varies = run.range.size() < block && chunk != chunks_.end() && chunk->second.size == run.range.size();
    return !varies && run.range.size() < block;
  });
  const bool varied = std::exchange(was_near_miss_, varies);
  const Bytes wanted = std::max(round_down(shared_chunk(), block), varied && varies ? block + block / 4 : block);
  return {nullptr, round_up(wanted, kPage), has_whole_pages};
}

void PinnedHeap::add(Chunk chunk) {
  const Range places = Range::of(next_place_ + kPage, chunk.size);  // The gap keeps chunks' runs apart.
  next_place_ = places.end;
  free_[chunk.has_whole_pages].add(places);
  chunks_.emplace(places.begin, std::move(chunk));
  ++empty_chunks_;
  stats_.chunks.add(1);
  stats_.held.add(places.size());
}

PinnedHeap::Block PinnedHeap::add_and_take(Chunk chunk, Bytes size) {
  add(std::move(chunk));
  const auto added = std::prev(chunks_.end());
  return take_from(added, Range::of(added->first, added->second.size), rounded(size));
}

std::vector<PinnedHeap::Chunk> PinnedHeap::remove_empty_chunks(Bytes most_held) {
  merge_last_freed();
  std::vector<Chunk> removed;
  for (auto at = chunks_.begin(); at != chunks_.end() && empty_chunks_ > 0 && stats_.held.current > most_held;) {
    const Range places = Range::of(at->first, at->second.size);
    FreeRuns& free = free_[at->second.has_whole_pages];
    if (!free.contains(places)) {
      ++at;
      continue;
    }
    free.take(places);
    --empty_chunks_;
    stats_.chunks.remove(1);
    stats_.held.remove(places.size());
    removed.push_back(std::move(at->second));
    at = chunks_.erase(at);
  }
  return removed;
}

PinnedHeap::Block PinnedHeap::take_from(Chunks::iterator chunk, Range run, Bytes size) {
  const Range place = Range::of(run.begin, size);
  if (run.size() == chunk->second.size) --empty_chunks_;
  free_[chunk->second.has_whole_pages].take(place);
  note_taken(size);
  return {chunk->second.memory->on_host() + (place.begin - chunk->first), place};
}

void PinnedHeap::note_taken(Bytes size) {
  stats_.blocks.add(1);
  stats_.bytes.add(size);
  peak_ = std::max(peak_, stats_.bytes.current);
}

void PinnedHeap::merge_last_freed() {
  const auto block = std::exchange(last_freed_, std::nullopt);
  if (!block) return;
  const Chunk& chunk = chunk_at(block->place.begin)->second;
  if (free_[chunk.has_whole_pages].add(block->place).size() == chunk.size) ++empty_chunks_;
}

Bytes PinnedHeap::shared_chunk() const {
  return std::clamp(stats_.held.current / kHeldForEachSharedChunk, kLeastSharedChunk, kLargestSharedChunk);
}

}  // namespace mmgp
