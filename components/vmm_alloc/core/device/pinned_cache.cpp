#include "components/vmm_alloc/core/device/pinned_cache.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

// Chunks of sizes that are no longer asked for go back once the cache holds this much more than twice its peak.
constexpr Bytes kSlack = 64 * MiB;
constexpr std::chrono::seconds kPauseAfterARefusal{1};  // Finding out that RAM is short is slow.

}  // namespace

PinnedCache::PinnedCache(Allocator& allocator) : allocator_(allocator) {
  allocator_.ram().set_cache(this, [this] { release(); });
}

PinnedCache::~PinnedCache() {
  allocator_.ram().set_cache(this, nullptr);
  if (heap_.stats().chunks.current == 0) return;
  for (const int device : allocator_.driver().started_devices()) allocator_.driver().synchronize(device);
}

Address PinnedCache::allocate(Bytes size, int device) {
  if (size == 0 || size > kLargestRequest) throw std::invalid_argument("a pinned block has from 1 to 2^60 bytes");
  Lock lock(mutex_);
  is_busy_ = true;
  if (!waiting_.empty()) collect(false);
  if (const auto cached = heap_.take(size)) return enter(*cached);
  if (device < 0) return {};
  collect(true);
  if (const auto cached = heap_.take(size)) return enter(*cached);
  if (os::coarse_now() < refuses_until_) throw RamShort("pinning has just been refused");
  PinnedHeap::Chunk chunk = heap_.plan_chunk(size);
  const Bytes most_held = 2 * std::max(heap_.peak(), heap_.stats().bytes.current + size) + kSlack;
  lock.unlock();
  release(excess(most_held, chunk.size));
  try {
    chunk = pin(std::move(chunk), device);
  } catch (const RamShort&) {
    lock.lock();
    refuses_until_ = os::coarse_now() + kPauseAfterARefusal;
    throw;
  }
  lock.lock();
  return enter(heap_.add_and_take(std::move(chunk), size));
}

void PinnedCache::free(Address address) {
  const Lock lock(mutex_);
  auto node = live_.extract(address);
  if (!node) throw std::invalid_argument("no pinned block starts at this address");
  Block& block = node.mapped();
  for (Use& use : block.uses) {
    if (use.timeline->stream().permanent) use.timeline->close(use.epoch = use.timeline->now());
  }
  if (block.uses.empty()) {
    heap_.give_back(block.bytes);
  } else {
    block.freed_as = ++frees_;
    waiting_.push_back(std::move(block));
  }
  spare_nodes_.keep(std::move(node));
}

void PinnedCache::set_caching(bool is_caching) {
  is_caching_ = is_caching;
  if (!is_caching) empty();
}

bool PinnedCache::record_stream(Address inside, StreamRef stream) {
  const Lock lock(mutex_);
  const auto after = live_.upper_bound(inside);
  if (after == live_.begin()) return false;
  Block& block = std::prev(after)->second;
  if (inside - block.bytes.on_host >= block.bytes.place.size()) return false;
  Streams& streams =
      streams_.try_emplace(stream.device, allocator_.driver(), stream.device, allocator_.captures()).first->second;
  // Each event is waited for, so it does not matter if another stream has had this handle before.
  Timeline& timeline = streams.timeline_of(stream);
  timeline.adopt_new_stream();
  timeline.enter(stream.permanent && stream.handle != kPerThreadStream);
  const Use use{&timeline, timeline.now()};
  // A stream that may be destroyed cannot be asked at the free, so its event follows the work that is queued now.
  if (!timeline.stream().permanent) {
    timeline.poll();
    timeline.close(use.epoch);
  }
  timeline.leave();
  const auto known = std::find_if(block.uses.begin(), block.uses.end(),
                                  [&](const Use& each) { return each.timeline == use.timeline; });
  if (known == block.uses.end()) {
    block.uses.push_back(use);
  } else {
    *known = use;
  }
  return true;
}

void PinnedCache::release(Bytes most_held) {
  const auto& captures = allocator_.captures().counts;
  if (std::any_of(captures.begin(), captures.end(), [](const auto& count) { return count > 0; })) return;
  std::vector<PinnedHeap::Chunk> chunks;  // They go after the lock has ended.
  const Lock lock(mutex_);
  collect(true);
  if (most_held == 0) heap_.forget_peak();
  chunks = heap_.remove_empty_chunks(most_held);
}

// The wait also ends the uses that no event could follow, as on an external stream during a capture.
void PinnedCache::empty() {
  Lock lock(mutex_);
  heap_.forget_peak();
  if (!heap_.may_have_empty_chunk() && waiting_.empty()) return;
  const std::uint64_t frees = frees_;
  lock.unlock();
  if (!allocator_.wait_for_all()) return;
  lock.lock();
  for (; !waiting_.empty() && waiting_.front().freed_as <= frees; waiting_.pop_front())
    heap_.give_back(waiting_.front().bytes);
  lock.unlock();
  release();
}

void PinnedCache::release_if_ram_is_short() {
  Lock lock(mutex_);
  const bool is_busy = std::exchange(is_busy_, false);
  if (!heap_.may_have_empty_chunk() && waiting_.empty()) return;
  const Bytes most_held = is_busy ? 2 * heap_.stats().bytes.current + kSlack : 0;
  lock.unlock();
  if (!is_caching_) return release();
  const std::vector<os::RamLevel> levels = allocator_.driver().ram_levels();
  if (std::any_of(levels.begin(), levels.end(), [](os::RamLevel each) { return each.available < each.margin(); }))
    release(most_held);
}

// As with cudaHostAlloc's memory, a forked child shares the chunk, and kernels must be able to use the CPU's addresses.
PinnedHeap::Chunk PinnedCache::pin(PinnedHeap::Chunk chunk, int device) {
  const char* const refusal = "the GPU has other addresses for this RAM than the CPU";
  if (has_two_addresses_) throw RamShort(refusal);
  Driver& driver = allocator_.driver();
  const std::vector<int> started = driver.started_devices();
  if (!started.empty() && std::count(started.begin(), started.end(), device) == 0) device = started.front();
  chunk.memory = std::make_unique<PinnedBlock>(driver, device, allocator_.ram(), PinnedBudget::kFramework, chunk.size,
                                               os::InChild::kShared);
  if (chunk.memory->on_device() == chunk.memory->on_host()) return chunk;
  has_two_addresses_ = true;
  throw RamShort(refusal);
}

Address PinnedCache::enter(PinnedHeap::Block bytes) {
  auto node = spare_nodes_.take(bytes.on_host);
  node.mapped().bytes = bytes;
  node.mapped().uses.clear();
  live_.insert(std::move(node));
  return bytes.on_host;
}

void PinnedCache::collect(bool all) {
  std::vector<const Timeline*> asked;
  const auto has_passed = [&](const Use& use) {
    if (use.timeline->has_passed(use.epoch)) return true;
    if (std::count(asked.begin(), asked.end(), use.timeline) > 0) return false;
    asked.push_back(use.timeline);
    use.timeline->close(use.epoch);  // A capture may have kept the free from doing this.
    use.timeline->poll();
    return use.timeline->has_passed(use.epoch);
  };
  for (auto block = waiting_.begin(); block != waiting_.end();) {
    if (std::all_of(block->uses.begin(), block->uses.end(), has_passed)) {
      heap_.give_back(block->bytes);
      block = waiting_.erase(block);
    } else if (all) {
      ++block;
    } else {
      return;
    }
  }
}

}  // namespace mmgp
