#include "components/ram_alloc/core/allocator.h"

#include <new>

#include "components/base/check.h"

namespace mmgp::ram {
namespace {

constexpr Bytes kLargestDefaultCap = 2 * GiB;
constexpr Bytes kCapOfALoopUnderPressure = 64 * MiB;
// More allocations than this between two checks of the available RAM count as a loop.
constexpr std::uint64_t kAllocationsOfALoop = 3;
constexpr std::chrono::milliseconds kTimeBetweenLooks{100};

}  // namespace

// If malloc fails in the middle of the heap's bookkeeping, the heap is given up: its blocks stay usable, and go
// straight back to the system.
template <class Action>
void Allocator::with_heap(Action action) noexcept {
  try {
    if (heap_is_sound_) action();
  } catch (const std::bad_alloc&) {
    heap_is_sound_ = false;
  }
}

void Allocator::configure(const Settings& settings) {
  const std::vector<os::RamLevel> levels = system_.levels();
  const Lock lock(mutex_);
  settings_ = settings;
  settings_.least = std::max<Bytes>(settings.least, 1);
  counters_.cache_cap = settings.cap.value_or(std::min(os::total_ram(levels) / 20, kLargestDefaultCap));
  machine_ram_ = levels.empty() ? kLargestRequest : levels.front().total;
  next_look_ = System::Time::min();
  if (enabled()) least_wanted_ = settings_.least;
  trim();
}

void Allocator::set_enabled(bool enabled) {
  const Lock lock(mutex_);
  least_wanted_ = enabled ? settings_.least : kNever;
  trim();
}

void* Allocator::allocate(Bytes size) noexcept {
  const Lock lock(mutex_);
  void* found = nullptr;
  with_heap([&]() MMGP_REQUIRES(mutex_) {
    if (size == 0 || size > std::min(machine_ram_, kLargestRequest)) return;
    const auto placed = heap_.allocate(round_up(size + settings_.overread, page_), cap_now() >= 2 * kHugePage);
    if (!placed) return;
    const Block block{placed->range.size(), round_up(size, page_)};
    blocks_[placed->range.begin] = block;
    found = pointer_to(placed->range.begin);
    in_blocks_ += block.size;
    counters_.live += block.counted;
    counters_.peak = std::max(counters_.peak, counters_.live);
    ++counters_.allocations;
    ++(placed->fresh == 0 ? counters_.hits : counters_.fresh);
    if (placed->moved > 0) ++counters_.remaps;
    if (watcher_)
      watcher_(watcher_context_, raw(placed->range.begin), static_cast<std::int64_t>(block.counted), counters_.live);
  });
  if (found) {
    trim();
  } else {
    ++counters_.fallbacks;
    notices_.add(Cause::kFallback, std::min(size, kLargestRequest), system_.now());
    // The request falls back to the previous CPU allocator, which may need the RAM and addresses of our cache.
    if (const Bytes freed = shrink_to(0); freed > 0) {
      ++counters_.trims;
      notices_.add(Cause::kPressure, freed, system_.now());
    }
  }
  return found;
}

bool Allocator::owns(const void* pointer) {
  if (raw(address_of(pointer)) % page_ != 0) return false;
  const Lock lock(mutex_);
  return blocks_.count(address_of(pointer)) > 0;
}

void Allocator::free(void* pointer) noexcept {
  const Lock lock(mutex_);
  const auto block = blocks_.extract(address_of(pointer));
  MMGP_CHECK(block);
  const Range range = Range::of(block.key(), block.mapped().size);
  in_blocks_ -= range.size();
  counters_.live -= block.mapped().counted;
  if (watcher_)
    watcher_(watcher_context_, raw(range.begin), -static_cast<std::int64_t>(block.mapped().counted), counters_.live);
  with_heap([&]() MMGP_REQUIRES(mutex_) { heap_.free(range); });
  if (!heap_is_sound_) system_.decommit(range);
  trim();
}

void Allocator::set_watcher(Watcher watcher, void* context) {
  const Lock lock(mutex_);
  watcher_ = watcher;
  watcher_context_ = context;
}

Bytes Allocator::release() {
  const Lock lock(mutex_);
  ++counters_.releases;
  return shrink_to(0);
}

Bytes Allocator::release_for_pinning() {
  const Lock lock(mutex_);
  const Bytes freed = shrink_to(0);
  if (freed == 0) return 0;
  ++counters_.releases;
  notices_.add(Cause::kPinning, freed, system_.now());
  return freed;
}

void Allocator::check_pressure() {
  if (!mutex_.try_lock()) return;
  trim();
  mutex_.unlock();
}

Counters Allocator::counters() {
  const Lock lock(mutex_);
  counters_.cached = heap_.cached();
  counters_.reserved = in_blocks_ + counters_.cached;
  return counters_;
}

void Allocator::reset_peak() {
  const Lock lock(mutex_);
  counters_.peak = counters_.live;
}

std::optional<Notice> Allocator::take_notice() {
  const Lock lock(mutex_);
  return notices_.take_oldest();
}

void Allocator::validate() {
  const Lock lock(mutex_);
  heap_.validate();
  Bytes live = 0;
  for (const auto& [address, block] : blocks_) live += block.size;
  MMGP_CHECK(heap_is_sound_ && live == in_blocks_ && live + heap_.cached() <= heap_.committed());
}

// A forked child drops the cache. It would have to copy each cached page before using it, and would keep the parent's
// old pages alive meanwhile.
void Allocator::after_fork_in_child() {
  shrink_to(0);
  mutex_.unlock();
}

Bytes Allocator::cap_now() {
  if (!enabled() || counters_.cache_cap == 0) return 0;
  if (const System::Time now = system_.now(); now >= next_look_) {
    next_look_ = now + kTimeBetweenLooks;
    under_pressure_ = is_ram_short();
    allocations_at_look_ = counters_.allocations;
  }
  if (!under_pressure_) return counters_.cache_cap;
  // With no cache at all, a loop over tensors of a few MiB would be several times slower than under malloc.
  const bool busy = counters_.allocations - allocations_at_look_ > kAllocationsOfALoop;
  return busy ? std::min(counters_.cache_cap, kCapOfALoopUnderPressure) : 0;
}

bool Allocator::is_ram_short() noexcept {
  try {
    const std::vector<os::RamLevel> levels = system_.levels();
    return std::any_of(levels.begin(), levels.end(), [&](os::RamLevel level) MMGP_REQUIRES(mutex_) {
      return level.available < settings_.pressure.value_or(level.margin() + counters_.cache_cap);
    });
  } catch (const std::bad_alloc&) {
    return true;
  }
}

void Allocator::trim() noexcept {
  with_heap([&]() MMGP_REQUIRES(mutex_) {
    const Bytes freed = heap_.cached() == 0 ? 0 : shrink_to(cap_now());
    if (freed == 0) return;
    ++counters_.trims;
    const Cause limit = under_pressure_ ? Cause::kPressure : Cause::kCap;
    notices_.add(enabled() ? limit : Cause::kDisabled, freed, system_.now());
  });
}

Bytes Allocator::shrink_to(Bytes most) {
  Bytes freed = 0;
  with_heap([&]() MMGP_REQUIRES(mutex_) { freed = heap_.trim(most); });
  counters_.released_bytes += freed;
  return freed;
}

}  // namespace mmgp::ram
