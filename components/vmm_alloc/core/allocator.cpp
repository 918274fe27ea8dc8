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

template <class Attempt>
auto Allocator::with_relief(Device& target, int index, Attempt attempt) {
  Bytes most_available = 0;
  Bytes least_allocated = Room::kUnlimited;
  for (int idle_answers = 0;;) {
    try {
      return attempt();
    } catch (const OutOfMemory& error) {
      const Device::Memory memory = target.memory();
      const bool progress = memory.room + memory.cached > most_available || memory.allocated < least_allocated;
      idle_answers = progress ? 0 : idle_answers + 1;
      most_available = std::max(most_available, memory.room + memory.cached);
      least_allocated = std::min(least_allocated, memory.allocated);
      if (idle_answers >= kMostIdleAnswers || !relieve(error, index)) throw;
    }
  }
}

Receipt Allocator::allocate(Bytes size, StreamRef stream, Wishes wishes) {
  if (size == 0) return {};
  if (!has_had_request_.load(std::memory_order_relaxed) && !has_had_request_.exchange(true)) {
    tell(Notice::kFirstRequest, stream.device, size);
  }
  Device& target = device(stream.device);
  // The application's callback comes before any spill, so with one nothing goes ahead of a shortage.
  const Reach reach = has_callback_.load(std::memory_order_relaxed) ? Reach::kVram : Reach::kVramOrAhead;
  Receipt receipt;
  try {
    receipt = with_relief(target, stream.device, [&] { return target.allocate(size, stream, wishes, reach); });
  } catch (const OutOfMemory& error) {
    if (spill_ == Spill::kOff || !error.could_spill) give_up(target, error);
    if (is_waived(target, size)) give_up(target, OutOfMemory("its caller can do with less", error.size));
    try {
      receipt = target.allocate(size, stream, wishes, Reach::kRam);
    } catch (const OutOfMemory& last) {
      give_up(target, last);
    }
  }
  if (receipt.fresh_spill > 0) tell(Notice::kSpill, stream.device, receipt.fresh_spill);
  return receipt;
}

Receipt Allocator::free(Address address) { return address == Address{} ? Receipt{} : owner_of(address).free(address); }

void Allocator::record_stream(Address address, StreamRef stream) {
  if (address != Address{}) owner_of(address).record_stream(address, stream);
}

void Allocator::empty_cache(std::optional<PoolId> only) {
  for_each_used([&](Device& used, int) { used.empty_cache(only); });
}

std::optional<Piece> Allocator::block_at(Address address) const {
  std::optional<Piece> found;
  for (int index = 0; index < devices_end_ && !found; ++index) {
    if (Device* used = devices_[index]) found = used->block_at(address);
  }
  return found;
}

Bytes Allocator::sleep(PoolId region, bool keep) {
  std::vector<Device*> awake;
  for_each_used([&](Device& used, int) {
    if (used.prepare_sleep(region)) awake.push_back(&used);
  });
  Bytes freed = 0;
  try {
    for_each_used([&](Device& used, int) { freed += used.sleep(region, keep); });
  } catch (...) {
    for (Device* each : awake) each->wake(region);
    throw;
  }
  return freed;
}

Bytes Allocator::wake(PoolId region) {
  Bytes taken = 0;
  for_each_used([&](Device& used, int index) {
    try {
      taken += with_relief(used, index, [&] { return used.wake(region); });
    } catch (const OutOfMemory& error) {
      give_up(used, error);
    }
  });
  return taken;
}

void Allocator::release_spare_ram() {
  for_each_used([](Device& used, int) { used.release_spare_ram(); });
}

bool Allocator::wait_for_all() {
  const std::vector<int> started = driver_.started_devices();
  try {
    return std::all_of(started.begin(), started.end(), [&](int index) {
      Device* used = device_if_used(index);
      return used ? used->wait_until_idle() : driver_.synchronize(index) == Status::kOk;
    });
  } catch (const DriverError&) {
    return false;
  }
}

void Allocator::set_spill(Spill spill) {
  const std::lock_guard lock(mutex_);
  spill_ = spill;
  for_each_used([&](Device& used, int) { used.set_spill(spill); });
}

void Allocator::set_limit(Bytes bytes, double share) {
  check_share(share);
  {
    const std::lock_guard lock(mutex_);
    for (Limits& limits : limits_) limits = {bytes, share, limits.fraction, limits.headroom};
    for (int index = 0; index < devices_end_; ++index) {
      if (owned_[index]) owned_[index]->set_limits(limits_[index]);
    }
  }
  for_each_used([](Device& used, int) { used.shrink_to_limit(); });
}

void Allocator::set_headroom(Bytes bytes) {
  const std::lock_guard lock(mutex_);
  for (Limits& limits : limits_) limits.headroom = bytes;
  for_each_used([&](Device& used, int index) { used.set_limits(limits_[index]); });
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
  has_callback_ = callback != nullptr;
  pressure_callback_ = std::move(callback);
}

void Allocator::set_collector(PressureCallback callback) {
  const std::lock_guard lock(mutex_);
  collector_ = std::move(callback);
}

void Allocator::add_reclaim_hook(std::uintptr_t key, PressureCallback hook) {
  if (!hook) throw std::invalid_argument("a reclaim hook must not be null");
  const std::lock_guard lock(mutex_);
  const auto is_same = [&](const auto& each) { return each.first == key; };
  if (std::none_of(reclaim_hooks_.begin(), reclaim_hooks_.end(), is_same)) reclaim_hooks_.emplace_back(key, hook);
}

void Allocator::remove_reclaim_hook(std::uintptr_t key) {
  const std::lock_guard lock(mutex_);
  const auto is_same = [&](const auto& each) { return each.first == key; };
  reclaim_hooks_.erase(std::remove_if(reclaim_hooks_.begin(), reclaim_hooks_.end(), is_same), reclaim_hooks_.end());
}

void Allocator::set_refresher(Refresher refresher) {
  const std::lock_guard lock(mutex_);
  refresher_ = std::move(refresher);
}

void Allocator::refresh() {
  std::unique_lock lock(mutex_);
  const Refresher refresher = refresher_;
  lock.unlock();
  if (refresher) refresher();
}

void Allocator::set_waiver(Waiver waiver) {
  const std::lock_guard lock(mutex_);
  waiver_ = std::move(waiver);
}

void Allocator::set_listener(Listener listener) {
  const std::lock_guard lock(mutex_);
  listener_ = std::move(listener);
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
    auto fresh = std::make_unique<Device>(driver_, index, policy_, captures_, *ram_);
    fresh->set_spill(spill_);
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
  for_each_used([](Device& used, int) { used.validate(); });
}

Device& Allocator::owner_of(Address address) const {
  for (int index = 0; index < devices_end_; ++index) {
    Device* used = devices_[index];
    if (used && used->covers(address)) return *used;
  }
  if (const auto block = block_at(address)) return *devices_[block->stream.device];
  throw std::invalid_argument("this address was not allocated by mmgp");
}

bool Allocator::is_waived(Device& target, Bytes size) {
  std::unique_lock lock(mutex_);
  const Waiver waiver = waiver_;
  lock.unlock();
  return waiver && target.is_outsized(size) && waiver();
}

void Allocator::give_up(Device& target, const OutOfMemory& error) {
  Shortage shortage = target.note_failure();
  shortage.request = error.size;
  shortage.others = driver_.tenants(shortage.device);
  shortage.refusal = error.what();
  try {
    if (error.could_spill) ram_->require(driver_, excess(error.size, shortage.free));
    shortage.spill_would_help = error.could_spill;
  } catch (const RamShort&) {
    shortage.spill_would_help = false;
  }
  tell(Notice::kOutOfMemory, shortage.device, error.size);
  throw OutOfMemory(shortage_text(shortage), error.size);
}

void Allocator::tell(Notice notice, int index, Bytes size) {
  std::unique_lock lock(mutex_);
  const Listener listener = listener_;
  lock.unlock();
  if (listener) listener(notice, index, size);
}

bool Allocator::relieve(const OutOfMemory& error, int index) {
  // A callback that runs short itself is not called again.
  static thread_local bool relieving = false;
  if (relieving) return false;
  PressureCallback collector;
  std::vector<PressureCallback> callbacks;
  {
    const std::lock_guard lock(mutex_);
    collector = collector_;
    for (const auto& [key, hook] : reclaim_hooks_) callbacks.push_back(hook);
    callbacks.push_back(pressure_callback_);
  }
  relieving = true;
  const std::unique_ptr<bool, void (*)(bool*)> reset(&relieving, [](bool* flag) { *flag = false; });
  const auto makes_room = [&](const PressureCallback& each) { return each && each(error.size, index) > 0; };
  return makes_room(collector) || device(index).ask_neighbours(error.size, error.could_spill) ||
         std::any_of(callbacks.begin(), callbacks.end(), makes_room);
}

}  // namespace mmgp
