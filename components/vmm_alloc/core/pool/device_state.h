// What the parts of one device's allocator share, and the bookkeeping that all of them need.
//
// Nothing here locks. Device holds its lock around every use.
#pragma once

#include "components/vmm_alloc/core/pool/block_table.h"
#include "components/vmm_alloc/core/pool/deferred_frees.h"
#include "components/vmm_alloc/core/pool/pools.h"
#include "components/vmm_alloc/core/vm/imports.h"

namespace mmgp {

// A number that names an output plan or an input guard. It is never 0.
using Serial = std::uint64_t;

struct DeviceState {
  DeviceState(Driver& driver, int index, const Policy& chosen, Captures& all_captures, PinnedBudget& ram);
  ~DeviceState();
  DeviceState(const DeviceState&) = delete;
  DeviceState& operator=(const DeviceState&) = delete;

  // Enters a new block in the table and the statistics. The reference lasts until a block is added or removed.
  Block& add_block(Pool& pool, Arena& arena, const Extent& extent, Bytes requested);
  // Returns the live block that starts at this address, and throws if there is none.
  Block& find(Address address);
  // Gives a freed block's bytes back to its pool.
  void release(const Block& block) {
    block.pool->free(block);
    --block.pool->references;
    note_released(block);
  }
  // Does the accounting of `release` alone, for a freed block whose bytes are still lent.
  void note_released(const Block& block);
  // Accounts for a segment that has left its pool, and frees it if it is the driver's. The segment must not come from a
  // user's allocator.
  void free_segment(const Pool& pool, Range range);

  // Adds a user to a private pool, and makes the pool if it is new.
  void retain_pool(PoolId id, std::shared_ptr<SegmentSource> source);
  // Whether this is a released pool with memory, in which a replay of its last graph may still be running.
  static bool has_leftovers(const Pool& pool) { return pool.id.is_private() && pool.is_dead() && !pool.is_empty(); }

  // Waits until all work that may use the device's memory has run. It returns false if a capture forbids that.
  bool synchronize();
  // Synchronises, after checking whether this thread has left a failed capture open.
  bool wait_until_idle();
  // Waits until the device is idle, so that pages can move, and throws if it cannot.
  void require_idle();

  void set_inherited(const Inherited& now);
  void set_observer(Observer fresh);
  // Brings the statistics up to date. If the caller passes a pool, no other one but the main pool may have changed.
  void update_stats(Pool* changed = nullptr);
  void notify(Change::Kind kind, const Block& block) const;
  void notify_of_moves(const Pool& pool);
  // An upper bound on what a synchronisation could free. It is no exact figure, as lent bytes can be in two blocks.
  Bytes cached() const;

  const Policy policy;
  Spill spill = Spill::kOff;
  Observer observer;
  Resources resources;
  VramBudget budget{resources};
  Captures& captures;
  Streams streams;
  DeviceTimeline timeline{resources.driver(), streams, captures};
  Pools pools;
  DeferredFrees deferred;
  BlockTable blocks;
  Imports imports{resources};
  Inherited inherited;
  PagedOut paged_out;
  Address moving{};  // The alias of the tensor whose block the pager is allocating or freeing.
  Counters counters;

 private:
  void notify_of_inherited() const;
};

}  // namespace mmgp
