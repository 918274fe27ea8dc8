#include "components/vmm_alloc/paging/transfer/twin_heap.h"

namespace mmgp::paging {
namespace {

constexpr Bytes kTwinAlignment = 4 * KiB;
constexpr Bytes kUsualChunk = 256 * MiB;

}  // namespace

// A chunk for large twins holds a whole number of them, and a little more, since sizes vary.
Bytes TwinHeap::chunk_for(Bytes twin) {
  const Bytes roomy = twin + twin / 16;
  return round_up(twin <= kUsualChunk / 8 ? kUsualChunk : round_up(kUsualChunk, roomy), kHugePage);
}

std::optional<Twin> TwinHeap::take(Bytes size) {
  if (!has_room_for(size)) return std::nullopt;
  const Bytes rounded = round_up(size, kTwinAlignment);
  const Range place = Range::of(free_.best_fit(rounded).value_or(Run{}).range.begin, rounded);
  free_.take(place);
  const auto& [start, chunk] = *std::prev(chunks_.upper_bound(place.begin));
  return Twin{chunk.on_host + (place.begin - start), chunk.on_device + (place.begin - start), place};
}

bool TwinHeap::has_room_for(Bytes size) {
  collect();
  return free_.best_fit(round_up(size, kTwinAlignment)).has_value();
}

void TwinHeap::grow_ahead(Bytes size) {
  collect();
  if (growing_.valid() || was_refused_) return;
  try {
    growing_ = std::async(launch_, source_, chunk_for(size));
  } catch (const std::system_error&) {
    was_refused_ = true;
  }
}

bool TwinHeap::finish_growing() {
  if (!growing_.valid()) return false;
  try {
    add(growing_.get());
  } catch (const std::runtime_error&) {
    was_refused_ = true;
  }
  return true;
}

bool TwinHeap::grow(Bytes size) {
  for (const Bytes whole : {chunk_for(size), round_up(size, kHugePage)}) {
    try {
      add(source_(whole));
      return true;
    } catch (const std::runtime_error&) {
      was_refused_ = true;
    }
  }
  return false;
}

bool TwinHeap::has_empty_chunk() const {
  return std::any_of(chunks_.begin(), chunks_.end(),
                     [&](const auto& each) { return free_.contains(Range::of(each.first, each.second.size)); });
}

void TwinHeap::release_empty_chunks() {
  for (auto at = chunks_.begin(); at != chunks_.end();) {
    const Range whole = Range::of(at->first, at->second.size);
    if (!free_.contains(whole)) {
      ++at;
      continue;
    }
    free_.take(whole);
    held_ -= whole.size();
    at = chunks_.erase(at);
  }
  was_refused_ = false;
}

void TwinHeap::add(Chunk chunk) {
  const Range places = Range::of(next_place_ + kTwinAlignment, chunk.size);  // The gap keeps chunks' runs apart.
  chunks_.emplace(places.begin, std::move(chunk));
  free_.add(places);
  next_place_ = places.end;
  held_ += places.size();
  was_refused_ = false;
}

void TwinHeap::collect() {
  if (growing_.valid() && growing_.wait_for(std::chrono::seconds(0)) != std::future_status::timeout) finish_growing();
}

}  // namespace mmgp::paging
