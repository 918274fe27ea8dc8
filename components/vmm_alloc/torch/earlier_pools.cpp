#include "components/vmm_alloc/torch/earlier_pools.h"

namespace mmgp::binding {
namespace {

bool has_pool(torch_api::CUDAAllocator& allocator, int device, PoolId pool) {
  try {
    return allocator.getPoolUseCount(static_cast<c10::DeviceIndex>(device), pool) > 0;
  } catch (const c10::Error&) {  // PyTorch's allocator throws for a pool that it has never had.
    return false;
  }
}

}  // namespace

void EarlierPools::claim(PoolId pool) {
  const Lock lock(mutex_);
  is_earlier_[pool] = true;
}

bool EarlierPools::owns(PoolId pool, int device_count) {
  if (!earlier_.is_in_use() || pool == PoolId{0, 0}) return false;
  if (claims_all_) return true;
  const Lock lock(mutex_);
  const auto [entry, is_new] = is_earlier_.try_emplace(pool, false);
  for (int device = 0; is_new && earlier_.is_native() && device < device_count; ++device) {
    entry->second = entry->second || has_pool(earlier_.get(), device, pool);
  }
  return entry->second;
}

std::optional<PoolId> EarlierPools::open(c10::DeviceIndex device, PoolId pool, bool is_earlier, const Filter& filter,
                                         bool for_capture) {
  if (!earlier_.is_in_use() || (earlier_.is_pluggable() && !is_earlier)) return pool;
  // PyTorch begins a capture without the GIL, so this can wait for a thread that needs the GIL.
  std::unique_lock no_emptying(emptying_, std::defer_lock);
  if (for_capture) no_emptying.lock();
  const Lock lock(mutex_);
  const auto shadow = for_capture ? std::optional(PoolId{0, ++last_shadow_}) : std::nullopt;
  if (const auto there = is_earlier ? pool : shadow) earlier_.get().beginAllocateToPool(device, *there, filter);
  if (shadow && !is_earlier) shadows_.emplace(std::pair(device, pool), *shadow);
  routes_.push_back({device, pool, is_earlier, filter, shadow});
  earlier_routes_ += is_earlier ? 1 : 0;
  return is_earlier ? shadow : pool;
}

std::optional<PoolId> EarlierPools::close(c10::DeviceIndex device, PoolId pool, bool is_earlier) {
  if (!earlier_.is_in_use()) return pool;
  const Lock lock(mutex_);
  const auto leads_there = [&](const Route& each) { return each.device == device && each.pool == pool; };
  const auto is_own = [&](const Route& each) { return leads_there(each) && each.opener == std::this_thread::get_id(); };
  auto found = std::find_if(routes_.rbegin(), routes_.rend(), is_own);
  if (found == routes_.rend()) found = std::find_if(routes_.rbegin(), routes_.rend(), leads_there);
  std::optional<PoolId> shadow;
  if (found != routes_.rend()) {  // A route that is not found may have been opened before mmgp was installed.
    shadow = found->shadow;
    earlier_routes_ -= found->is_earlier ? 1 : 0;
    routes_.erase(std::next(found).base());
  }
  if (const auto there = is_earlier ? pool : shadow) earlier_.get().endAllocateToPool(device, *there);
  return is_earlier ? shadow : pool;
}

void EarlierPools::release_shadows(c10::DeviceIndex device, PoolId pool) {
  const Lock lock(mutex_);
  while (const auto entry = shadows_.extract({device, pool})) {
    earlier_.get().releasePool(device, entry.mapped());
    earlier_.note_pool_released();
  }
}

bool EarlierPools::give_back() {
  if (!earlier_.is_in_use()) return false;
  const std::shared_lock emptying(emptying_, std::try_to_lock);
  if (emptying && !has_route_there()) return earlier_.give_back();
  earlier_.refresh();
  return false;
}

// Some releases of PyTorch take any open route for a capture, and assert that there is none when the cache is emptied.
bool EarlierPools::has_route_there() {
  const Lock lock(mutex_);
  return std::any_of(routes_.begin(), routes_.end(), [](const Route& each) { return each.is_earlier || each.shadow; });
}

bool EarlierPools::find_route(mmgp_stream stream) {
  const Lock lock(mutex_);
  const auto found = std::find_if(routes_.rbegin(), routes_.rend(), [&](const Route& each) {
    return each.device == stream.device && each.filter(stream_at(stream.handle));
  });
  return found != routes_.rend() && found->is_earlier;
}

}  // namespace mmgp::binding
