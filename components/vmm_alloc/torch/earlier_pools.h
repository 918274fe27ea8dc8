// Which private pools are the earlier allocator's, and the routes that lead to them.
//
// A pool that existed before mmgp stays wholly that allocator's, with its checkpoints and its custom allocator. Each
// of the two allocators must also know of the other's captures, because it may neither wait for the device nor record
// an event then. So a capture opens a second route, to a shadow pool of the allocator that does not own it.
#pragma once

#include <map>
#include <optional>
#include <shared_mutex>
#include <thread>

#include "components/base/mutex.h"
#include "components/vmm_alloc/torch/earlier_allocator.h"

namespace mmgp::binding {

using Filter = std::function<bool(cudaStream_t)>;

class EarlierPools {
 public:
  explicit EarlierPools(EarlierAllocator& earlier) : earlier_(earlier) {}

  // New pools become the earlier allocator's too.
  void claim_all() { claims_all_ = true; }
  bool claims_all() const { return claims_all_; }
  // Marks a pool as the earlier allocator's, for an allocator that cannot list its pools.
  void claim(PoolId pool);
  bool owns(PoolId pool, int device_count);

  // `open` and `close` begin and end a route in the earlier allocator, where one is needed. They return the pool for
  // the core's route, if the core is to have one.
  std::optional<PoolId> open(c10::DeviceIndex device, PoolId pool, bool is_earlier, const Filter& filter,
                             bool for_capture);
  std::optional<PoolId> close(c10::DeviceIndex device, PoolId pool, bool is_earlier);
  // Releases the shadow pools of one of the core's pools, which has lost its last user.
  void release_shadows(c10::DeviceIndex device, PoolId pool);

  // Whether the newest route that takes this thread's allocation leads to the earlier allocator.
  bool takes(mmgp_stream stream) { return C10_UNLIKELY(earlier_routes_ > 0) && find_route(stream); }
  // Has the earlier allocator give its cache back, unless a capture forbids that.
  bool give_back();

 private:
  struct Route {
    c10::DeviceIndex device;
    PoolId pool;
    bool is_earlier;
    Filter filter;
    std::optional<PoolId> shadow;  // Only a capture's route has a shadow pool.
    std::thread::id opener = std::this_thread::get_id();
  };

  bool find_route(mmgp_stream stream);
  bool has_route_there();

  EarlierAllocator& earlier_;
  std::atomic<bool> claims_all_{false};
  std::atomic<int> earlier_routes_{0};
  // This lock is held shared while the earlier allocator's cache is emptied, which no capture may overlap.
  std::shared_mutex emptying_;
  Mutex mutex_;  // This lock is taken before the earlier allocator's.
  std::map<PoolId, bool> is_earlier_ MMGP_GUARDED_BY(mutex_);
  std::vector<Route> routes_ MMGP_GUARDED_BY(mutex_);
  // These shadow pools are in the earlier allocator.
  std::multimap<std::pair<c10::DeviceIndex, PoolId>, PoolId> shadows_ MMGP_GUARDED_BY(mutex_);
  // Shadow pools get IDs far above PyTorch's own.
  std::uint64_t last_shadow_ MMGP_GUARDED_BY(mutex_) = std::uint64_t{1} << 60;
};

}  // namespace mmgp::binding
