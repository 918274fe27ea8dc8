#include "components/vmm_alloc/core/allocator.h"

#include "components/vmm_alloc/core/errors.h"

namespace mmgp {
namespace {

// How often in a row a pressure callback may claim success while nothing is freed.
constexpr int kMostIdleAnswers = 8;

int checked(int index) {
  if (index < 0 || index >= kMaxDevices) throw std::invalid_argument("there is no device " + std::to_string(index));
  return index;
}

void check_share(double share) {
  if (!(share >= 0 && share <= 1)) throw std::invalid_argument("a share of the VRAM must be between 0 and 1");
}

}  // namespace

Receipt Allocator::allocate(Bytes size, StreamRef stream, bool plain) {
  if (size == 0) return {};
  Device& target = device(stream.device);
  Bytes most_available = 0;
  Bytes least_allocated = Room::kUnlimited;
  for (int idle_answers = 0;;) {
    try {
      return target.allocate(size, stream, plain);
    } catch (const OutOfMemory&) {
      const Device::Memory memory = target.memory();
      const Bytes allocated = target.counters().allocated_bytes.all.current;
      const bool progress = memory.room + memory.cached > most_available || allocated < least_allocated;
      idle_answers = progress ? 0 : idle_answers + 1;
      most_available = std::max(most_available, memory.room + memory.cached);
      least_allocated = std::min(least_allocated, allocated);
      if (idle_answers >= kMostIdleAnswers || !relieve(size, stream.device)) {
        target.note_failure();
        throw;
      }
    }
  }
}

Receipt Allocator::free(Address address) { return address == Address{} ? Receipt{} : owner_of(address).free(address); }

void Allocator::record_stream(Address address, StreamRef stream) {
  if (address != Address{}) owner_of(address).record_stream(address, stream);
}

void Allocator::empty_cache(std::optional<PoolId> only) {
  for (int index = 0; index < devices_end_; ++index) {
    if (Device* used = devices_[index]) used->empty_cache(only);
  }
}

std::optional<Piece> Allocator::block_at(Address address) const {
  std::optional<Piece> found;
  for (int index = 0; index < devices_end_ && !found; ++index) {
    if (Device* used = devices_[index]) found = used->block_at(address);
  }
  return found;
}

void Allocator::set_limit(Bytes bytes, double share) {
  check_share(share);
  {
    const std::lock_guard lock(mutex_);
    for (Limits& limits : limits_) limits = {bytes, share, limits.fraction};
    for (int index = 0; index < devices_end_; ++index) {
      if (owned_[index]) owned_[index]->set_limits(limits_[index]);
    }
  }
  for (int index = 0; index < devices_end_; ++index) {
    if (Device* used = devices_[index]) used->shrink_to_limit();
  }
}

void Allocator::set_fraction(int index, double fraction) {
  check_share(fraction);
  {
    const std::lock_guard lock(mutex_);
    limits_[checked(index)].fraction = fraction;
    if (owned_[index]) owned_[index]->set_limits(limits_[index]);
  }
  if (Device* used = devices_[index]) used->shrink_to_limit();
}

double Allocator::fraction(int index) {
  const std::lock_guard lock(mutex_);
  return limits_[checked(index)].fraction;
}

void Allocator::set_pressure_callback(PressureCallback callback) {
  const std::lock_guard lock(mutex_);
  pressure_callback_ = std::move(callback);
}

void Allocator::set_collector(PressureCallback callback) {
  const std::lock_guard lock(mutex_);
  collector_ = std::move(callback);
}

void Allocator::set_observer(const Observer& observer) {
  const std::lock_guard lock(mutex_);
  observer_ = observer;
  for (const auto& device : owned_) {
    if (device) device->set_observer(observer);
  }
}

Device& Allocator::device(int index) {
  if (Device* used = device_if_used(index)) return *used;
  const std::lock_guard lock(mutex_);
  if (!owned_[index]) {
    auto fresh = std::make_unique<Device>(driver_, index, policy_, captures_);
    fresh->set_observer(observer_);
    fresh->set_limits(limits_[index]);
    owned_[index] = std::move(fresh);
    devices_end_ = std::max(devices_end_.load(), index + 1);
    devices_[index] = owned_[index].get();
  }
  return *owned_[index];
}

Device* Allocator::device_if_used(int index) const { return devices_[checked(index)]; }

void Allocator::validate() {
  for (int index = 0; index < devices_end_; ++index) {
    if (Device* used = devices_[index]) used->validate();
  }
}

Device& Allocator::owner_of(Address address) const {
  for (int index = 0; index < devices_end_; ++index) {
    Device* used = devices_[index];
    if (used && used->covers(address)) return *used;
  }
  if (const auto block = block_at(address)) return *devices_[block->stream.device];
  throw std::invalid_argument("this address was not allocated by mmgp");
}

bool Allocator::relieve(Bytes size, int index) {
  // A callback that runs short itself is not called again.
  static thread_local bool relieving = false;
  if (relieving) return false;
  PressureCallback collector;
  PressureCallback callback;
  {
    const std::lock_guard lock(mutex_);
    collector = collector_;
    callback = pressure_callback_;
  }
  relieving = true;
  const std::unique_ptr<bool, void (*)(bool*)> reset(&relieving, [](bool* flag) { *flag = false; });
  return (collector && collector(size, index) > 0) || (callback && callback(size, index) > 0);
}

}  // namespace mmgp
