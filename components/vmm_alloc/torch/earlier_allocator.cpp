#include "components/vmm_alloc/torch/earlier_allocator.h"

#include <cstring>

namespace mmgp::binding {
namespace {

// The size of the request that this thread is passing to the earlier allocator. An earlier tensor that is resized asks
// that allocator directly, and then this is 0.
thread_local std::size_t forwarded_size = 0;

// The earlier allocator runs this whenever its own cache cannot serve a request.
class MakeWay final : public c10::FreeMemoryCallback {
 public:
  explicit MakeWay(mmgp_allocator* core) : core_(core) {}

  // The answer is false because no block has come back to that allocator's own cache.
  bool Execute() override {
    std::int32_t is_allowed = 1;
    mmgp_make_way(core_, current_device(), forwarded_size, &is_allowed);
    TORCH_CHECK_WITH(OutOfMemoryError, is_allowed != 0, "CUDA out of memory. Tried to allocate ", forwarded_size,
                     " bytes in a pool of PyTorch's own allocator, which would pass mmgp's VRAM limit.");
    return false;
  }

 private:
  mmgp_allocator* const core_;
};

mmgp_inherited figures_of(const c10::CachingDeviceAllocator::DeviceStats& stats, bool with_peaks) {
  const auto count = [](std::int64_t number) { return static_cast<std::uint64_t>(std::max<std::int64_t>(number, 0)); };
  const auto all = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return {count(stats.allocation[all].current),
          count(stats.allocated_bytes[all].current),
          count(stats.requested_bytes[all].current),
          count(stats.segment[all].current),
          count(stats.reserved_bytes[all].current),
          with_peaks ? count(stats.allocated_bytes[all].peak) : 0,
          with_peaks ? count(stats.reserved_bytes[all].peak) : 0};
}

}  // namespace

EarlierAllocator::EarlierAllocator(mmgp_allocator* core, Allocator* allocator)
    : core_(core),
      allocator_(allocator),
      kind_(allocator->name() == "native"            ? Kind::kNative
            : allocator->name() == "cudaMallocAsync" ? Kind::kAsync
                                                     : Kind::kPluggable) {}

EarlierAllocator::Allocator& EarlierAllocator::started(int device_count) {
  const Lock lock(mutex_);
  if (!allocator_->initialized()) allocator_->init(device_count);
  for (const auto& [accessor, device] : std::exchange(peers_, {})) allocator_->enablePeerAccess(accessor, device);
  return *allocator_;
}

void EarlierAllocator::enable_peer_access(c10::DeviceIndex accessor, c10::DeviceIndex device) {
  const Lock lock(mutex_);
  if (allocator_->initialized()) return allocator_->enablePeerAccess(accessor, device);
  peers_.emplace_back(accessor, device);
}

void EarlierAllocator::keep_in_use(int device_count) {
  started(device_count);
  const Lock lock(mutex_);
  if (is_in_use()) return;
  passed_.resize(static_cast<std::size_t>(device_count));
  device_count_ = device_count;
  if (kind_ == Kind::kNative) allocator_->attachAllocatorTraceTracker([this](const auto&) { has_changed_ = true; });
  pass_figures(true);
  if (kind_ == Kind::kNative) {
    c10::FreeCudaMemoryCallbacksRegistry()->Register(kFreeMemoryCallbackName,
                                                     [core = core_] { return std::make_unique<MakeWay>(core); });
  }
}

// cudaMallocAsync's allocator has no trace trackers, so its statistics are read on every refresh.
void EarlierAllocator::refresh() {
  if (!is_in_use()) return;
  const Lock lock(mutex_);
  if (kind_ == Kind::kAsync || has_changed()) pass_figures(false);
}

void* EarlierAllocator::allocate(std::size_t size, cudaStream_t stream) {
  const std::unique_ptr<std::size_t, void (*)(std::size_t*)> forget(&forwarded_size, [](std::size_t* at) { *at = 0; });
  forwarded_size = size;
  return allocator_->raw_alloc_with_stream(size, stream);
}

bool EarlierAllocator::give_back() {
  if (!is_in_use()) return false;
  Lock lock(mutex_);
  const Totals before = pass_figures(false);
  if (before.second == before.first || before == after_emptying_) return false;
  // Emptying may take the GIL, for a memory history, while a thread that holds the GIL asks for the figures.
  lock.unlock();
  empty_cache_of(*allocator_, {0, 0});
  lock.lock();
  after_emptying_ = pass_figures(false);
  return after_emptying_.second < before.second;
}

void EarlierAllocator::note_pool_released() {
  const Lock lock(mutex_);
  after_emptying_ = {};
}

// The default allocator knows its blocks by their deleter, and a user's allocator may give them any.
void EarlierAllocator::record_stream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream,
                                     bool has_our_deleter) const {
  const c10::DeleterFnPtr deleter = allocator_->raw_deleter();
  if (pointer.get_deleter() == deleter || is_pluggable()) return allocator_->recordStream(pointer, stream);
  if (!has_our_deleter) return;
  c10::DataPtr as_its_own(pointer.get(), pointer.get(), deleter, pointer.device());
  const std::unique_ptr<c10::DataPtr, void (*)(c10::DataPtr*)> keep_block(
      &as_its_own, [](c10::DataPtr* borrowed) { static_cast<void>(borrowed->release_context()); });
  allocator_->recordStream(as_its_own, stream);
}

void EarlierAllocator::add_to(torch_api::SnapshotInfo& snapshot, PoolId pool, bool include_traces) const {
  if (!is_native()) return;
  const torch_api::SnapshotInfo theirs = snapshot_of(*allocator_, pool, include_traces);
  snapshot.segments.insert(snapshot.segments.begin(), theirs.segments.begin(), theirs.segments.end());
  for (std::size_t device = 0; device < std::min(snapshot.device_traces.size(), theirs.device_traces.size());
       ++device) {
    auto& entries = snapshot.device_traces[device];
    std::vector<torch_api::TraceEntry> all;
    std::copy_if(theirs.device_traces[device].begin(), theirs.device_traces[device].end(), std::back_inserter(all),
                 [](const auto& entry) { return entry.action_ != torch_api::TraceEntry::SNAPSHOT; });
    all.insert(all.end(), entries.begin(), entries.end());
    std::stable_sort(all.begin(), all.end(),
                     [](const auto& one, const auto& other) { return one.time_.t_ < other.time_.t_; });
    entries = std::move(all);
  }
}

// `has_changed_` is cleared first, so that a change in the meantime sets it again.
EarlierAllocator::Totals EarlierAllocator::pass_figures(bool with_peaks) {
  has_changed_ = false;
  Totals totals;
  for (int device = 0; kind_ != Kind::kPluggable && device < device_count_; ++device) {
    const mmgp_inherited now =
        figures_of(allocator_->getDeviceStats(static_cast<c10::DeviceIndex>(device)), with_peaks);
    mmgp_inherited& passed = passed_[static_cast<std::size_t>(device)];
    if (std::memcmp(&now, &passed, sizeof now) != 0) check(mmgp_set_inherited(core_, device, &now));
    passed = now;
    totals = {totals.first + now.allocated, totals.second + now.reserved};
  }
  return totals;
}

}  // namespace mmgp::binding
