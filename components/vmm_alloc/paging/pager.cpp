#include "components/vmm_alloc/paging/pager.h"

namespace mmgp::paging {
namespace {

constexpr const char* kPagingOwner = "paging";
constexpr std::size_t kMostFreshBlocks = 64;
constexpr Bytes kWorthARecovery = 64 * MiB;
constexpr std::uint64_t kMostShortagesBetweenRecoveries = 1 << 14;

// Other libraries and the framework may have caches to give up. They are asked ever more rarely.
bool is_time_to_ask_others(std::uint64_t shortages) {
  const bool is_power_of_eight = (shortages & (shortages - 1)) == 0 && (shortages & 0x1249) != 0;
  return is_power_of_eight || shortages % kMostShortagesBetweenRecoveries == 0;
}

// Takes over the storages that a thread's operator has used, and keeps them alive. No lock may be held as it is made or
// destroyed.
class Retained {
 public:
  Retained(const Framework& framework, Caller& caller)
      : framework_(framework), caller_(caller), all_(std::move(caller.open)) {
    caller.open.clear();
    for (Caller::Open& each : all_) each.is_retained = framework.retain(each.owner.get()) != 0;
  }
  ~Retained() {
    for (const Caller::Open& each : all_) {
      if (each.is_retained) framework_.release(each.owner.get());
    }
    all_.clear();
    if (caller_.open.empty()) caller_.open.swap(all_);  // This saves an allocation in the next operator.
  }
  Retained(const Retained&) = delete;
  Retained& operator=(const Retained&) = delete;

  const std::vector<Caller::Open>& storages() const { return all_; }

 private:
  const Framework& framework_;
  Caller& caller_;
  std::vector<Caller::Open> all_;
};

}  // namespace

Pager::Pager(Allocator& allocator, TwinHeap::Source source) : allocator_(allocator), source_(std::move(source)) {}

Pager::~Pager() {
  allocator_.set_evictor(nullptr);
  for (const auto& [index, each] : devices_) allocator_.driver().synchronize(index);
}

void Pager::connect(const Framework& framework, std::function<std::string()> line_of_caller) {
  const Registry::Guard guard(registry_);
  registry_.connect(framework, std::move(line_of_caller));
}

void Pager::set_mode(Mode mode) {
  const Registry::Guard guard(registry_);
  if (mode != Mode::kOff && !registry_.framework().track) throw std::invalid_argument("paging needs a framework");
  mode_ = mode;
  const auto evictor = [this](Bytes size, int device) { return make_room(size, device) ? 1 : 0; };
  allocator_.set_evictor(mode >= Mode::kOn ? Allocator::PressureCallback(evictor) : nullptr);
  for (const auto& [index, each] : devices_) configure(index, each->parts);
}

void Pager::set_recording(const TraceSink& sink) {
  const Registry::Guard guard(registry_);
  if (static_cast<bool>(sink) == static_cast<bool>(sink_)) return;
  sink_ = sink;
  for (const auto& [index, each] : devices_) {
    each->parts.recorder.reset();
    configure(index, each->parts);
  }
}

void Pager::flush_recording() {
  const Registry::Guard guard(registry_);
  for (const auto& [index, each] : devices_) {
    if (each->parts.recorder) each->parts.recorder->collect();
  }
}

AllocResult Pager::allocate(Caller& caller, Bytes size, StreamRef stream, AllocOptions options) {
  if (size == 0) return {};
  std::optional<AllocResult> result = allocator_.allocate_at_once(size, stream, options);
  if (result && result->address == Address{}) result = allocate_by_evicting(size, stream, options);
  if (!result) result = allocator_.allocate(size, stream, options);
  note_allocation(caller, *result, size, stream);
  return *result;
}

Address Pager::bury(Address address) {
  const Registry::Guard guard(registry_);
  Storage* found = registry_.find_at(address);
  if (!found) throw std::invalid_argument("no tracked storage points to this address");
  const auto storage = found->shared_from_this();
  DeviceParts& parts = on(storage->home.device).parts;
  parts.agenda.remove(*storage);
  parts.predictor.note_death(*storage);
  parts.allocated.store(excess(parts.allocated, storage->size), std::memory_order_relaxed);
  registry_.remove(*storage);
  return parts.moves.bury(*storage);
}

void Pager::begin(Caller& caller, Operator op) {
  caller.is_in_operator = true;
  caller.has_allocated = false;
  caller.op = op;
  caller.peak = 0;
  if (mode_.load(std::memory_order_relaxed) != Mode::kChecking || op.kind == OperatorKind::kTakesAddress) return;
  const Registry::Guard guard(registry_);
  for (const auto& [index, each] : devices_) {
    each->parts.agenda.set_kept(true);
    each->parts.evictor.evict(kLargestRequest, {});
  }
}

void Pager::use(Caller& caller, const OperatorSteps::Request& request) {
  const bool has_only_results =
      request.count > 0 && std::all_of(request.operands, request.operands + request.count,
                                       [](const Operand& each) { return each.flags & Operand::kResult; });
  if (has_only_results && caller.fresh.empty()) return;
  const Registry::Guard guard(registry_, request.count > 0);
  try {
    on(request.stream.device).steps.use(caller, request, !is_off());
  } catch (const std::exception&) {
    // The operator runs all the same, and may write a storage whose other copy has not been given up.
    for (const Caller::Open& each : caller.open) {
      Storage& storage = *each.storage;
      if (!storage.fixed_by && !storage.is_dead) registry_.note_fixed(storage, "the driver failed to move it", true);
    }
    throw;
  }
}

void Pager::end(Caller& caller, bool was_on_gpu, const char* reason) {
  caller.is_in_operator = false;
  if (!was_on_gpu && !caller.has_allocated && caller.visits.empty()) return;
  // Taking an address counts for little, since one kernel's launch may take hundreds.
  caller.progress += caller.op.kind == OperatorKind::kTakesAddress ? 1 : Caller::kProgressOfAnOperator;
  caller.fresh.clear();
  if (caller.visits.empty()) {
    ++caller.skipped;
    if (caller.holds.empty() || caller.holds.front().until > caller.progress) return;
    const Registry::Guard guard(registry_);
    return end_holds(caller, caller.progress);
  }

  // Releasing a storage may run Python, and so operators on this thread. This one must be over by then.
  const Retained retained(registry_.framework(), caller);
  const Registry::Guard guard(registry_);
  const std::vector<Caller::Visit> visits = std::exchange(caller.visits, {});
  caller.serial = 0;
  for (const Caller::Visit& visit : visits) {
    on(visit.stream.device).steps.finish(caller, retained.storages(), visit, reason);
  }
  caller.skipped = 0;
  end_holds(caller, caller.progress);
  if (mode_ == Mode::kWatching) return;
  for (const Caller::Visit& visit : visits) {
    DeviceParts& parts = on(visit.stream.device).parts;
    parts.planner.after_step(visit.stream, parts.allocated);
  }
}

void Pager::retire(Caller& caller) {
  if (caller.is_in_operator) end(caller, false, nullptr);
  if (caller.holds.empty()) return;
  const Registry::Guard guard(registry_);
  end_holds(caller, ~std::uint64_t{0});
}

Bytes Pager::bring_back(int device) {
  const Registry::Guard guard(registry_);
  Bytes moved = 0;
  for (const auto& storage : registry_.all_on(device)) {
    DeviceParts& parts = on(device).parts;
    parts.planner.levels(storage->home, moved == 0 && storage->is_away());
    const auto is_free_to_move = [&] { return storage->points_to_twin && storage->queue != nullptr; };
    if (!is_free_to_move() || !registry_.retain(*storage) || !is_free_to_move()) continue;
    if (storage->is_away() && parts.moves.fetch(*storage) == Fetch::kStarted) moved += storage->size;
    if (storage->is_arriving()) parts.moves.settle(*storage);
    parts.agenda.update(*storage);
  }
  return moved;
}

bool Pager::release_ram(bool is_forced) {
  const Registry::Guard guard(registry_);
  bool has_released = false;
  for (const auto& [index, each] : devices_) {
    DeviceParts& parts = each->parts;
    const auto is_in_ram = [](const auto& storage) { return storage->points_to_twin; };
    const auto all = registry_.all_on(index);
    const bool is_over = std::none_of(all.begin(), all.end(), is_in_ram);
    if (is_over || is_forced) has_released = parts.supply.release() || has_released;
    if (is_over) parts.planner.rest();
  }
  return has_released;
}

Bytes Pager::evictable(int device) {
  const Registry::Guard guard(registry_);
  return devices_.count(device) > 0 ? on(device).parts.evictor.evictable(0, 0) : 0;
}

bool Pager::tracks_any() {
  const Registry::Guard guard(registry_);
  return !registry_.empty();
}

bool Pager::could_move(const Caller& caller, void* key) {
  const Registry::Guard guard(registry_);
  if (const Storage* storage = registry_.find(key)) return !storage->fixed_by;
  const Address address{registry_.framework().address_of(key)};
  return std::any_of(caller.fresh.begin(), caller.fresh.end(),
                     [&](const auto& each) { return each.is_in_operator && each.address == address; });
}

void Pager::with_address_of(void* key, const std::function<void(Address)>& visit) {
  const Registry::Guard guard(registry_);
  const Storage* storage = registry_.find(key);
  visit(!storage             ? Address{registry_.framework().address_of(key)}
        : storage->is_away() ? storage->alias()
                             : storage->block);
}

Pager::Stats Pager::stats(int device) {
  const Registry::Guard guard(registry_);
  if (devices_.count(device) == 0) return {};
  DeviceParts& parts = on(device).parts;
  if (parts.bus.waits() > 0) parts.bus.tidy_up();
  Stats now{parts.moves.paged_out(), parts.twins.held(), parts.bus.totals()};
  for (const Site& site : registry_.sites()) now.fixed += site.device == device ? site.bytes : 0;
  return now;
}

void Pager::reset_peak(int device) {
  const Registry::Guard guard(registry_);
  if (devices_.count(device) == 0) return;
  Stat& paged_out = on(device).parts.moves.paged_out();
  paged_out.peak = paged_out.current;
}

std::vector<Site> Pager::sites() {
  const Registry::Guard guard(registry_);
  return registry_.sites();
}

Pager::PerDevice& Pager::on(int device) {
  if (PerDevice* known = known_.at(static_cast<std::size_t>(device))) return *known;
  const auto pin = [&allocator = allocator_, device](Bytes size) {
    const auto block = std::make_shared<PinnedBlock>(allocator.driver(), device, allocator.ram(), kPagingOwner, size);
    return TwinHeap::Chunk{block->on_host(), block->on_device(), size, block};
  };
  auto fresh = std::make_unique<PerDevice>(allocator_, device, registry_, source_ ? source_ : pin,
                                           source_ ? std::launch::deferred : std::launch::async);
  configure(device, fresh->parts);
  return *(known_[static_cast<std::size_t>(device)] = (devices_[device] = std::move(fresh)).get());
}

void Pager::configure(int device, DeviceParts& parts) {
  parts.evictor.set_enabled(mode_ >= Mode::kOn);
  parts.device.call(&PagingRoom::set_paged, mode_ >= Mode::kOn);
  parts.moves.set_checking(mode_ == Mode::kChecking);
  if (mode_ == Mode::kOff) {
    parts.twins.finish_growing();
    parts.costs = {};
  }
  if (sink_ && !parts.recorder) parts.recorder.emplace(allocator_.driver(), device, parts.bus, sink_);
}

// It returns nothing if the allocator's own steps should come first, or if evicting does not help.
std::optional<AllocResult> Pager::allocate_by_evicting(Bytes size, StreamRef stream, AllocOptions options) {
  if (mode_ < Mode::kOn || allocator_.has_callbacks()) return std::nullopt;
  const Registry::Guard guard(registry_, true);
  PerDevice& device = on(stream.device);
  DeviceParts& parts = device.parts;
  if (is_time_to_ask_others(++device.shortages) || parts.bus.streams().may_be_capturing()) return std::nullopt;
  parts.agenda.set_kept(true);
  for (bool is_first = true;; is_first = false) {
    const PagingRoom::Levels levels = parts.planner.levels(stream);
    const Bytes missing = std::max<Bytes>(excess(size, levels.free), 1);
    if (levels.recoverable >= kWorthARecovery || parts.evictor.evictable(0, missing) < missing) return std::nullopt;
    if (is_first) parts.planner.note_shortage(stream, size);
    if (parts.evictor.evict(missing, {}) == 0) return std::nullopt;
    const std::optional<AllocResult> result = parts.device.allocate_at_once(size, stream, options);
    if (!result || result->address != Address{}) return result;
  }
}

// The allocator calls this when all else has failed, and tries again if it returns true.
bool Pager::make_room(Bytes size, int device) {
  const StreamRef stream{device, kDefaultStream, true};
  Bytes missing = 0;
  bool can_fit = false;
  {
    const Registry::Guard guard(registry_);
    DeviceParts& parts = on(device).parts;
    if (parts.bus.streams().may_be_capturing()) return false;
    parts.agenda.set_kept(true);
    const PagingRoom::Levels levels = parts.planner.levels(stream);
    missing = std::max(excess(size, levels.free + levels.recoverable), Policy::kOrdinaryPage);
    if (parts.evictor.evictable(0, missing) < missing) parts.comparisons.note_shortage();
    can_fit = parts.evictor.evictable(0, missing) >= missing;
  }
  Device& target = allocator_.device(device);
  if (!can_fit && (size > 2 * target.call(&Reports::memory).total || allocator_.should_refuse_spill(target, size))) {
    return false;
  }
  const Registry::Guard guard(registry_, true);
  DeviceParts& parts = on(device).parts;
  parts.planner.note_shortage(stream, can_fit ? size : 0);
  return parts.evictor.evict(missing, {}) > 0;
}

void Pager::note_allocation(Caller& caller, const AllocResult& result, Bytes size, StreamRef stream) {
  caller.has_allocated = true;
  const bool is_checking = mode_.load(std::memory_order_relaxed) == Mode::kChecking;
  if (size <= kLargestSmallBlock && !is_checking) return;
  caller.peak = std::max(caller.peak, result.allocated);
  if (PerDevice* known = known_[static_cast<std::size_t>(stream.device)]) {
    known->parts.allocated.store(result.allocated, std::memory_order_relaxed);
  }
  auto& fresh = caller.fresh;
  const auto is_same = [&](const Caller::Fresh& each) { return each.address == result.address; };
  fresh.erase(std::remove_if(fresh.begin(), fresh.end(), is_same), fresh.end());
  if (!result.may_move || !stream.permanent || stream.handle == kPerThreadStream) return;
  if (fresh.size() == kMostFreshBlocks) fresh.erase(fresh.begin());
  fresh.push_back({result.address, size, stream, result.spilled, caller.is_in_operator});
}

void Pager::end_holds(Caller& caller, std::uint64_t until) {
  for (; !caller.holds.empty() && caller.holds.front().until <= until; caller.holds.pop_front()) {
    Storage& storage = *caller.holds.front().storage;
    --storage.holds;
    on(storage.home.device).parts.agenda.update(storage);
  }
}

}  // namespace mmgp::paging
