// The pinned RAM behind PyTorch's own pinned tensors. A freed block is used again once its copies have run.
#pragma once

#include <chrono>
#include <deque>

#include "components/base/mutex.h"
#include "components/vmm_alloc/core/device/allocator.h"
#include "components/vmm_alloc/core/host/pinned_heap.h"

namespace mmgp {

// Any thread may call any method. Only `empty` and `set_caching` take a device's lock.
class PinnedCache {
 public:
  explicit PinnedCache(Allocator& allocator);
  ~PinnedCache();
  PinnedCache(const PinnedCache&) = delete;
  PinnedCache& operator=(const PinnedCache&) = delete;

  // Throws RamShort or DriverError. `device` gets a context only if no device has one. If it is negative,
  // only the cache is searched, and the address is 0 if that has no room.
  Address allocate(Bytes size, int device) MMGP_EXCLUDES(mutex_);
  void free(Address block) MMGP_EXCLUDES(mutex_);
  // Says that work on the stream uses the block around this address. It returns false if there is no such block.
  bool record_stream(Address inside, StreamRef stream) MMGP_EXCLUDES(mutex_);

  // Gives chunks that hold nothing back to the system, until at most so many bytes are held. During a capture it does
  // nothing.
  void release(Bytes most_held = 0) MMGP_EXCLUDES(mutex_);
  // Waits for the devices, and then gives back all that it can.
  void empty() MMGP_EXCLUDES(mutex_);
  // Without caching, the cache is emptied, and `release_if_ram_is_short` does not wait for a shortage.
  void set_caching(bool is_caching) MMGP_EXCLUDES(mutex_);
  // A cache that has served a request since the last such call keeps about as much as is in use.
  void release_if_ram_is_short() MMGP_EXCLUDES(mutex_);

  // Runs `action(stats)` under the lock.
  template <class Action>
  void with_stats(Action action) MMGP_EXCLUDES(mutex_) {
    const Lock lock(mutex_);
    action(heap_.stats());
  }

 private:
  struct Use {
    Timeline* timeline;
    Epoch epoch;
  };
  struct Block {
    PinnedHeap::Block bytes;
    std::vector<Use> uses;
    std::uint64_t freed_as = 0;  // This counts the frees.
  };
  using Blocks = std::map<Address, Block>;

  PinnedHeap::Chunk pin(PinnedHeap::Chunk chunk, int device) MMGP_EXCLUDES(mutex_);
  Address enter(PinnedHeap::Block bytes) MMGP_REQUIRES(mutex_);
  // Takes back the waiting blocks whose streams have passed: all of them, or those before the first that must wait.
  void collect(bool all) MMGP_REQUIRES(mutex_);

  Allocator& allocator_;
  std::atomic<bool> has_two_addresses_{false};
  std::atomic<bool> is_caching_{true};
  Mutex mutex_;
  std::uint64_t frees_ MMGP_GUARDED_BY(mutex_) = 0;
  bool is_busy_ MMGP_GUARDED_BY(mutex_) = false;
  std::chrono::steady_clock::time_point refuses_until_ MMGP_GUARDED_BY(mutex_);
  PinnedHeap heap_ MMGP_GUARDED_BY(mutex_);
  std::map<int, Streams> streams_ MMGP_GUARDED_BY(mutex_);
  Blocks live_ MMGP_GUARDED_BY(mutex_);
  SpareNodes<Blocks> spare_nodes_ MMGP_GUARDED_BY(mutex_);
  std::deque<Block> waiting_ MMGP_GUARDED_BY(mutex_);
};

}  // namespace mmgp
