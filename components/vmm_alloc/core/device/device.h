// One device's allocator. It holds the lock, serves allocations and frees, and decides the order of the other steps.
//
// Its parts do the rest. They share a DeviceState and never lock: `call` runs one of their methods under the lock.
#pragma once

#include <functional>
#include <tuple>

#include "components/base/mutex.h"
#include "components/vmm_alloc/core/device/reports.h"
#include "components/vmm_alloc/core/graphs/output_plans.h"
#include "components/vmm_alloc/core/ipc/shared_blocks.h"
#include "components/vmm_alloc/core/pressure/paging_room.h"
#include "components/vmm_alloc/core/pressure/regions.h"
#include "components/vmm_alloc/core/pressure/spiller.h"

namespace mmgp {

// What an allocation or a free did, and the device's totals just after it.
struct AllocResult {
  Address address{};
  Bytes size = 0;
  Bytes allocated = 0;
  Bytes reserved = 0;
  int device = 0;
  bool plain = false;
  bool may_move = false;  // The block is in no pool or region, so the pager may have it.
  bool spilled = false;   // VRAM was too short for all of it.
  Bytes fresh_spill = 0;  // The memory outside the VRAM that had to be taken for it.
};

// What the calling thread asks for. A region yields to `plain`, and to any route other than a warm-up's.
struct AllocOptions {
  bool plain = false;  // The block is to be an ordinary allocation of the driver's, as from cudaMalloc.
  std::uint64_t region = 0;
};

enum class Placement {
  kVram,
  kVramOrAhead,  // The block may also be spilled ahead of a predicted shortage.
  kRam,          // The request has just failed, so it spills without repeating the recovery.
};

// Any thread may call any public method.
class Device {
 public:
  Device(Driver& driver, int index, const Policy& policy, Captures& captures, PinnedBudget& ram)
      : state_(driver, index, policy, captures, ram), exports_(driver, index) {}

  AllocResult allocate(Bytes requested, const StreamRef& stream, AllocOptions options, Placement placement)
      MMGP_EXCLUDES(mutex_);
  // Allocates in the main pool, with no recovery and no wait. The address is 0 if VRAM is short, and there is no result
  // if the block belongs in another pool.
  std::optional<AllocResult> allocate_at_once(Bytes requested, StreamRef stream, AllocOptions options)
      MMGP_EXCLUDES(mutex_);
  // The pager frees and allocates a live tensor's block with these two. While it has none, observers know the tensor by
  // its alias. The second returns the address 0 if VRAM is short, unless it may spill, and then it throws.
  void page_out(Address block, Address alias) MMGP_EXCLUDES(mutex_);
  Address page_in(Address alias, Bytes requested, StreamRef stream, bool may_spill) MMGP_EXCLUDES(mutex_);
  // Takes back bytes that a block of this stream had before. With no `pool`, the routes decide.
  AllocResult allocate_at(Address address, Bytes requested, StreamRef stream, std::optional<PoolId> pool)
      MMGP_EXCLUDES(mutex_);
  AllocResult free(Address address) MMGP_EXCLUDES(mutex_);
  void record_stream(Address address, StreamRef stream) MMGP_EXCLUDES(mutex_);
  // Gives back what the main pool and the released ones can spare, or only what one of them can.
  void empty_cache(std::optional<PoolId> only = std::nullopt) MMGP_EXCLUDES(mutex_);

  void open_route(Route route) MMGP_EXCLUDES(mutex_);
  void close_plan(Serial plan) MMGP_EXCLUDES(mutex_);
  void on_input_freed(Serial guard) MMGP_EXCLUDES(mutex_);

  void set_limits(const Limits& limits) MMGP_EXCLUDES(mutex_);
  // Lets a peer use this device's memory. Unless `is_for_pages_only`, that gives the peer a context.
  void add_peer(int peer, bool is_for_pages_only = false) MMGP_EXCLUDES(mutex_);

  // Runs a method of one of the parts under the lock, as in `call(&Regions::wake, region)`.
  template <class Part, class Method, class... Arguments>
  auto call(Method Part::* method, Arguments&&... arguments) MMGP_EXCLUDES(mutex_) {
    const DeviceLock lock(*this, changes_of<Part>());
    return (part<Part>().*method)(std::forward<Arguments>(arguments)...);
  }
  // Runs `action(pools)` under the lock.
  template <class Action>
  auto with_pools(Action action) MMGP_EXCLUDES(mutex_) {
    const Lock lock(mutex_);
    return action(part<DeviceState>().pools);
  }

  // These two need no lock. `covers` is true of every address in a page, used or not, and of none in a segment.
  bool covers(Address address) const MMGP_UNCHECKED_LOCKS { return state_.resources.contains(address); }
  Exports& exports() { return exports_; }

 private:
  // The pools whose statistics a call may leave behind. Counting all of them takes time in proportion to their number.
  enum class Changes { kNone, kInMainPool, kInAnyPool };

  template <class Part>
  static constexpr Changes changes_of() {
    if (std::is_same_v<Part, Reports>) return Changes::kNone;
    // A reclaimer counts the pools again itself when it has changed any.
    const bool only_main =
        std::is_same_v<Part, PagingRoom> || std::is_same_v<Part, DeviceState> || std::is_same_v<Part, Reclaimer>;
    return only_main ? Changes::kInMainPool : Changes::kInAnyPool;
  }

  // The lock, for calls that may have to call a user's allocator. As it ends, it brings the statistics up to date,
  // and gives users' allocators the segments that are no longer needed.
  class MMGP_LOCK_RULE(scoped_lockable) DeviceLock {
   public:
    DeviceLock(Device& device, Changes changes) MMGP_ACQUIRE(device.mutex_) : device_(device), changes_(changes) {
      device.mutex_.lock();
    }
    ~DeviceLock() MMGP_RELEASE();
    DeviceLock(const DeviceLock&) = delete;
    DeviceLock& operator=(const DeviceLock&) = delete;

   private:
    Device& device_;
    const Changes changes_;
  };

  template <class Part>
  Part& part() MMGP_REQUIRES(mutex_) {
    return std::get<Part&>(
        std::tie(state_, plans_, lending_, reclaimer_, spiller_, regions_, paging_room_, shared_, reports_));
  }

  // Releases the lock for the length of the call.
  void call_user(const std::function<void()>& call) MMGP_REQUIRES(mutex_);
  void return_user_segments() MMGP_REQUIRES(mutex_);

  Pool& pool_for(StreamRef stream, AllocOptions options) MMGP_REQUIRES(mutex_);
  AllocResult allocate_in(Pool& pool, Bytes requested, StreamRef stream, Placement placement) MMGP_REQUIRES(mutex_);
  Block& allocate_in_pages(Pool& pool, Bytes requested, StreamRef stream, Placement placement) MMGP_REQUIRES(mutex_);
  // Frees what has become free meanwhile, and what the limit no longer allows.
  void prepare(Heap& heap) MMGP_REQUIRES(mutex_);
  Block* try_main_pool(Bytes requested, StreamRef stream) MMGP_REQUIRES(mutex_);
  Block& allocate_in_segments(Pool& pool, Bytes requested, StreamRef stream) MMGP_REQUIRES(mutex_);
  Address new_segment(Pool& pool, Bytes size, StreamRef stream) MMGP_REQUIRES(mutex_);
  AllocResult finish_allocation(Block& block) MMGP_REQUIRES(mutex_);
  [[noreturn]] void report_shortage(Bytes size, bool could_spill = false) MMGP_REQUIRES(mutex_);
  // Frees the block when its last owner has gone.
  AllocResult drop_owner(Block& block) MMGP_REQUIRES(mutex_);
  AllocResult result_for(const Pool& pool, Range range) const MMGP_REQUIRES(mutex_);

  Mutex mutex_;
  DeviceState state_ MMGP_GUARDED_BY(mutex_);
  Exports exports_;  // It has a lock of its own.
  OutputPlans plans_ MMGP_GUARDED_BY(mutex_){state_};
  Lending lending_ MMGP_GUARDED_BY(mutex_){state_};
  Reclaimer reclaimer_ MMGP_GUARDED_BY(mutex_){state_, lending_};
  Spiller spiller_ MMGP_GUARDED_BY(mutex_){state_, reclaimer_};
  Regions regions_ MMGP_GUARDED_BY(mutex_){state_, lending_, reclaimer_};
  PagingRoom paging_room_ MMGP_GUARDED_BY(mutex_){state_};
  SharedBlocks shared_ MMGP_GUARDED_BY(mutex_){state_, exports_};
  Reports reports_ MMGP_GUARDED_BY(mutex_){state_, lending_};
};

}  // namespace mmgp
