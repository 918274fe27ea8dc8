#include "components/vmm_alloc/core/device/allocator.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

// How often in a row a pressure callback may claim success while nothing is freed.
constexpr int kMostIdleAnswers = 8;

// This is the failure that the calling thread's listener is being told of.
thread_local Shortage* failure_being_told = nullptr;

int checked(int index) {
  if (index < 0 || index >= kMaxDevices) throw std::invalid_argument("there is no device " + std::to_string(index));
  return index;
}

void check_share(double share) {
  if (!(share >= 0 && share <= 1)) throw std::invalid_argument("a share of the VRAM must be between 0 and 1");
}

}  // namespace

template <class Attempt>
auto Allocator::with_reclaim(Device& target, int index, Attempt attempt) {
  Bytes most_available = 0;
  Bytes least_allocated = VramBudget::kUnlimited;
  for (int idle_answers = 0;;) {
    try {
      return attempt();
    } catch (const OutOfMemory& error) {
      const Reports::Memory memory = target.call(&Reports::memory_as_last_seen);
      const bool progress = memory.room + memory.cached > most_available || memory.allocated < least_allocated;
      idle_answers = progress ? 0 : idle_answers + 1;
      most_available = std::max(most_available, memory.room + memory.cached);
      least_allocated = std::min(least_allocated, memory.allocated);
      if (idle_answers >= kMostIdleAnswers || !reclaim(error, index)) throw;
    }
  }
}

inline Device& Allocator::device_for_request(Bytes size, int index) {
  if (!has_had_request_.load(std::memory_order_relaxed) && !has_had_request_.exchange(true)) {
    tell(Notice::kFirstRequest, index, size);
  }
  return device(index);
}

std::optional<AllocResult> Allocator::allocate_at_once(Bytes size, StreamRef stream, AllocOptions options) {
  return device_for_request(size, stream.device).allocate_at_once(size, stream, options);
}

AllocResult Allocator::allocate(Bytes size, const StreamRef& stream, AllocOptions options) {
  if (size == 0) return {};
  Device& target = device_for_request(size, stream.device);
  // The application's callback comes before any spill, so with one nothing goes ahead of a shortage.
  const Placement placement =
      has_callback_.load(std::memory_order_relaxed) ? Placement::kVram : Placement::kVramOrAhead;
  AllocResult result;
  try {
    result = with_reclaim(target, stream.device, [&] { return target.allocate(size, stream, options, placement); });
  } catch (const OutOfMemory& error) {
    if (spill_ == Spill::kOff || !error.could_spill) give_up(target, error);
    if (should_refuse_spill(target, size))
      give_up(target, OutOfMemory("it is a cuDNN workspace, and cuDNN will try a smaller one", error.size));
    try {
      result = target.allocate(size, stream, options, Placement::kRam);
      result.spilled = true;
    } catch (const OutOfMemory& last) {
      give_up(target, last);
    }
  }
  if (result.fresh_spill > 0) tell(Notice::kSpill, stream.device, result.fresh_spill);
  return result;
}

AllocResult Allocator::free(Address address) {
  return address == Address{} ? AllocResult{} : owner_of(address).free(address);
}

void Allocator::record_stream(Address address, StreamRef stream) {
  if (address != Address{}) owner_of(address).record_stream(address, stream);
}

void Allocator::empty_cache(std::optional<PoolId> only) {
  for_each_used([&](Device& used, int) { used.empty_cache(only); });
}

std::optional<BlockInfo> Allocator::block_at(Address address) const {
  std::optional<BlockInfo> found;
  for (int index = 0; index < devices_end_ && !found; ++index) {
    if (Device* used = devices_[index]) found = used->call(&Reports::block_at, address);
  }
  return found;
}

Bytes Allocator::sleep(PoolId region, bool keep) {
  std::vector<Device*> awake;
  for_each_used([&](Device& used, int) {
    if (used.call(&Regions::prepare_sleep, region)) awake.push_back(&used);
  });
  Bytes freed = 0;
  try {
    for_each_used([&](Device& used, int) { freed += used.call(&Regions::sleep, region, keep); });
  } catch (...) {
    for (Device* each : awake) each->call(&Regions::wake, region);
    throw;
  }
  return freed;
}

Bytes Allocator::wake(PoolId region) {
  Bytes taken = 0;
  for_each_used([&](Device& used, int index) {
    try {
      taken += with_reclaim(used, index, [&] { return used.call(&Regions::wake, region); });
    } catch (const OutOfMemory& error) {
      give_up(used, error);
    }
  });
  return taken;
}

void Allocator::release_spare_ram() {
  for_each_used([](Device& used, int) { used.call(&Reclaimer::release_spare_ram); });
}

bool Allocator::wait_for_all() {
  const std::vector<int> started = driver_.started_devices();
  try {
    return std::all_of(started.begin(), started.end(), [&](int index) {
      Device* used = device_if_used(index);
      return used ? used->call(&DeviceState::wait_until_idle) : driver_.synchronize(index) == Status::kOk;
    });
  } catch (const DriverError&) {
    return false;
  }
}

void Allocator::set_spill(Spill spill) {
  const Lock lock(mutex_);
  spill_ = spill;
  for_each_used([&](Device& used, int) { used.call(&Spiller::set_mode, spill); });
}

void Allocator::set_limit(Bytes bytes, double share) {
  check_share(share);
  {
    const Lock lock(mutex_);
    for (Limits& limits : limits_) limits = {bytes, share, limits.fraction, limits.headroom};
    pass_on_limits();
  }
  for_each_used([](Device& used, int) { used.call(&Reclaimer::shrink_to_limit); });
}

void Allocator::set_headroom(Bytes bytes) {
  const Lock lock(mutex_);
  for (Limits& limits : limits_) limits.headroom = bytes;
  pass_on_limits();
}

void Allocator::pass_on_limits() {
  for (int index = 0; index < devices_end_; ++index) {
    if (owned_[index]) owned_[index]->set_limits(limits_[index]);
  }
}

void Allocator::set_fraction(int index, double fraction) {
  check_share(fraction);
  {
    const Lock lock(mutex_);
    limits_[checked(index)].fraction = fraction;
    if (owned_[index]) owned_[index]->set_limits(limits_[index]);
  }
  if (Device* used = devices_[index]) used->call(&Reclaimer::shrink_to_limit);
}

double Allocator::fraction(int index) {
  const Lock lock(mutex_);
  return limits_[checked(index)].fraction;
}

void Allocator::set_pressure_callback(PressureCallback callback) {
  const Lock lock(mutex_);
  has_callback_ = callback != nullptr;
  pressure_callback_ = std::move(callback);
}

void Allocator::set_free_memory_callbacks(PressureCallback callback) {
  const Lock lock(mutex_);
  free_memory_callbacks_ = std::move(callback);
}

void Allocator::add_reclaim_hook(std::uintptr_t key, PressureCallback hook) {
  if (!hook) throw std::invalid_argument("a reclaim hook must not be null");
  const Lock lock(mutex_);
  const auto is_same = [&](const auto& each) { return each.first == key; };
  if (std::none_of(reclaim_hooks_.begin(), reclaim_hooks_.end(), is_same)) {
    reclaim_hooks_.emplace_back(key, std::move(hook));
  }
  has_hooks_ = true;
}

void Allocator::remove_reclaim_hook(std::uintptr_t key) {
  const Lock lock(mutex_);
  const auto is_same = [&](const auto& each) { return each.first == key; };
  reclaim_hooks_.erase(std::remove_if(reclaim_hooks_.begin(), reclaim_hooks_.end(), is_same), reclaim_hooks_.end());
  has_hooks_ = !reclaim_hooks_.empty();
}

void Allocator::set_evictor(PressureCallback evictor) {
  const Lock lock(mutex_);
  evictor_ = std::move(evictor);
}

void Allocator::set_refresher(Refresher refresher) {
  const Lock lock(mutex_);
  refresher_ = std::move(refresher);
}

void Allocator::refresh() {
  Lock lock(mutex_);
  const Refresher refresher = refresher_;
  lock.unlock();
  if (refresher) refresher();
}

void Allocator::set_spill_veto(SpillVeto veto) {
  const Lock lock(mutex_);
  spill_veto_ = std::move(veto);
}

void Allocator::set_listener(Listener listener) {
  const Lock lock(mutex_);
  listener_ = std::move(listener);
}

void Allocator::set_observer(const Observer& observer) {
  const Lock lock(mutex_);
  observer_ = observer;
  for (const auto& device : owned_) {
    if (device) device->call(&DeviceState::set_observer, observer);
  }
}

Device& Allocator::device(int index) {
  if (Device* used = device_if_used(index)) return *used;
  const Lock lock(mutex_);
  if (!owned_[index]) {
    auto fresh = std::make_unique<Device>(driver_, index, policy_, captures_, *ram_);
    fresh->call(&Spiller::set_mode, spill_);
    fresh->call(&DeviceState::set_observer, observer_);
    fresh->set_limits(limits_[index]);
    owned_[index] = std::move(fresh);
    devices_end_ = std::max(devices_end_.load(), index + 1);
    devices_[index] = owned_[index].get();
  }
  return *owned_[index];
}

Device* Allocator::device_if_used(int index) const { return devices_[checked(index)]; }

void Allocator::validate() {
  for_each_used([](Device& used, int) { used.call(&Reports::validate); });
}

Device& Allocator::owner_of(Address address) const {
  for (int index = 0; index < devices_end_; ++index) {
    Device* used = devices_[index];
    if (used && used->covers(address)) return *used;
  }
  if (const auto block = block_at(address)) return *devices_[block->stream.device];
  throw std::invalid_argument("this address was not allocated by mmgp");
}

bool Allocator::should_refuse_spill(Device& target, Bytes size) {
  Lock lock(mutex_);
  const SpillVeto veto = spill_veto_;
  lock.unlock();
  return veto && target.call(&Spiller::is_outsized, size) && veto();
}

// Asking takes milliseconds, so the answer holds for as long as the same VRAM is neither free nor ours.
std::optional<OtherProcessUsage> Allocator::other_process_usage(const Shortage& shortage) {
  const std::pair key{shortage.device, excess(shortage.total, shortage.free + shortage.reserved)};
  Lock lock(mutex_);
  if (others_asked_at_ == key) return others_;
  lock.unlock();
  const auto usage = driver_.other_process_usage(shortage.device);
  lock.lock();
  others_asked_at_ = key;
  return others_ = usage;
}

void Allocator::give_up(Device& target, const OutOfMemory& error) {
  Shortage shortage = target.call(&Reports::note_failure);
  shortage.request = error.size;
  shortage.others = other_process_usage(shortage);
  shortage.refusal = error.what();
  try {
    if (error.could_spill) ram_->require(driver_, excess(error.size, shortage.free));
    shortage.spill_would_help = error.could_spill;
  } catch (const RamShort&) {
    shortage.spill_would_help = false;
  }
  {
    const std::unique_ptr<Shortage, void (*)(Shortage*)> telling(failure_being_told = &shortage,
                                                                 [](Shortage*) { failure_being_told = nullptr; });
    tell(Notice::kOutOfMemory, shortage.device, error.size);
  }
  throw OutOfMemory(oom_message(shortage), error.size);
}

void Allocator::explain_failure(const char* text) {
  if (failure_being_told) failure_being_told->holders = text;
}

void Allocator::tell(Notice notice, int index, Bytes size) {
  Lock lock(mutex_);
  const Listener listener = listener_;
  lock.unlock();
  if (listener) listener(notice, index, size);
}

bool Allocator::reclaim(const OutOfMemory& error, int index) {
  // A callback that runs short itself is not called again.
  static thread_local bool reclaiming = false;
  if (reclaiming) return false;
  PressureCallback framework;
  std::vector<PressureCallback> callbacks;
  {
    const Lock lock(mutex_);
    framework = free_memory_callbacks_;
    for (const auto& [key, hook] : reclaim_hooks_) callbacks.push_back(hook);
    callbacks.push_back(pressure_callback_);
    callbacks.push_back(evictor_);
  }
  reclaiming = true;
  const std::unique_ptr<bool, void (*)(bool*)> reset(&reclaiming, [](bool* flag) { *flag = false; });
  const auto makes_room = [&](const PressureCallback& each) { return each && each(error.size, index) > 0; };
  return makes_room(framework) || device(index).call(&Reclaimer::ask_neighbours, error.size, error.could_spill) ||
         std::any_of(callbacks.begin(), callbacks.end(), makes_room);
}

}  // namespace mmgp
