// One device's pools, and the routes that send allocations to them.
//
// A graph replays on any stream, and PyTorch releases its pool without waiting. So a pool gets only new pages, keeps
// them while it has a user, and gives them back after the device has been synchronised.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "components/vmm_alloc/core/pool/pool.h"

namespace mmgp {

struct Route {
  // Eager work on one stream, which the pool's captures then replace. The stream outlives the route.
  struct Warmup {
    std::uint64_t serial;
    StreamRef stream;
  };

  PoolId pool;
  // This is asked under the device's lock, by the thread that allocates.
  std::function<bool(StreamHandle)> takes;
  // While such a route is open, streams may start to capture at any moment.
  bool for_capture = true;
  std::optional<StreamHandle> origin{};  // Where the capture begins, if that stream is never destroyed.
  std::optional<Warmup> warmup{};
  std::thread::id opener = std::this_thread::get_id();
  bool abandoned = false;
};

class Pools {
 public:
  Pools(Resources& resources, VramBudget& budget, DeviceTimeline& timeline, const Policy& policy,
        const Observer& observer, std::atomic<int>& captures);

  Pool& main() { return *main_; }
  // The pool of the newest route that takes this stream, or else the main one. A warm-up's yields to a capture's.
  Pool& route(StreamHandle stream, bool skip_warmups = false) {
    return routes_.empty() ? *main_ : find_route(stream, skip_warmups);
  }
  Pool* find(PoolId id);
  // Throws if there is no such pool.
  Pool& at(PoolId id);
  // Makes the region's pool if there is none. A region has no user, so its free pages may go like the main pool's.
  Pool& region(PoolId id);

  // Makes the pool for `pool`'s cudaMalloc-backed blocks if there is none. It has one user for as long as `pool` has
  // any.
  Pool& plain_part_of(const Pool& pool);

  // Adds a user, and makes the pool if it is new. A source counts only then.
  Pool& retain(PoolId id, std::shared_ptr<SegmentSource> source = nullptr);
  void release(PoolId id);
  void forbid_splitting(PoolId id);
  // Opens a route, and adds a user to its pool, whom closing the route does not remove.
  void open(Route route);
  void close(PoolId id);
  // Closes a warm-up's route, and removes the user that opening it added.
  void close_warmup(std::uint64_t serial);

  struct Scope {
    Pool& pool;
    StreamRef stream;
  };
  // The warm-up or capture that this thread is in. Its stream is `hint`, if that is part of the capture.
  std::optional<Scope> scope_of_this_thread(StreamRef hint);

  // PyTorch 2.11 leaves the route of a failed capture open. Its thread, at a later call, can see that it is over.
  void discount_abandoned_captures();

  // Forgets the pools that have neither users nor memory.
  void sweep();
  // The statistics of all pools but the main one, each as of its last `recount`.
  const PoolStats& private_stats() const { return private_stats_; }
  void recount(Pool& pool);

  template <class Visit>
  void for_each(Visit visit) {
    for (const auto& [id, pool] : pools_) visit(*pool);
  }

 private:
  Pool& make(PoolId id);
  Pool& find_route(StreamHandle stream, bool skip_warmups = false);

  Resources& resources_;
  VramBudget& budget_;
  DeviceTimeline& timeline_;
  const Policy& policy_;
  const Observer& observer_;
  std::atomic<int>& captures_;
  std::map<PoolId, std::unique_ptr<Pool>> pools_;
  Pool* main_;
  std::vector<Route> routes_;
  PoolStats private_stats_;
};

}  // namespace mmgp
