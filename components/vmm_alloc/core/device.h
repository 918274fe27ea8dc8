// One device's allocator: its lock, its live blocks, and what happens when VRAM is short.
#pragma once

#include <mutex>

#include "components/vmm_alloc/core/block_table.h"
#include "components/vmm_alloc/core/deferred_frees.h"
#include "components/vmm_alloc/core/pools.h"
#include "components/vmm_alloc/core/streams.h"

namespace mmgp {

// What an allocation or a free did, and the device's totals just after it.
struct Receipt {
  Address address{};
  Bytes size = 0;
  Bytes allocated = 0;
  Bytes reserved = 0;
  int device = 0;
  bool plain = false;
};

// Every public method may be called from any thread. Those that only report are in device_reports.cpp.
class Device {
 public:
  Device(Driver& driver, int index, const Policy& policy, Captures& captures);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // `plain` asks for an ordinary allocation of the driver's, unless a route takes the block.
  Receipt allocate(Bytes requested, StreamRef stream, bool plain = false);
  // Takes back bytes that a block of this stream had before. With no `pool`, the routes decide.
  Receipt allocate_at(Address address, Bytes requested, StreamRef stream, std::optional<PoolId> pool);
  Receipt free(Address address);
  void record_stream(Address address, StreamRef stream);
  // Gives back what the main pool and the dead ones can spare, or only what one of them can.
  void empty_cache(std::optional<PoolId> only = std::nullopt);

  // Runs `action(pools)` under the lock.
  template <class Action>
  auto with_pools(Action action) {
    const std::lock_guard lock(mutex_);
    return action(pools_);
  }

  // Needs no lock. It is true of every address in a page, whether or not a block is there, and of none in a segment.
  bool covers(Address address) const { return resources_.contains(address); }
  void set_limits(const Limits& limits);
  // Apart from `set_limits`, because it may call a user's allocator.
  void shrink_to_limit();
  void add_peer(int peer);
  void set_observer(Observer observer);

  struct Memory {
    Bytes room;
    Bytes total;
    Bytes limit;
    Bytes cached;  // Reserved, but not allocated.
  };
  Memory memory();
  Bytes largest_block(StreamRef stream);
  // The live block that starts at this address.
  std::optional<Piece> block_at(Address address);
  // By address.
  std::vector<Piece> pieces();

  Counters counters();
  void note_failure();
  void reset_peaks();
  void reset_totals();
  void reset_mark();

  void validate();

 private:
  class Section;

  Receipt allocate_in_pages(Pool& pool, Bytes requested, StreamRef stream);
  Receipt allocate_in_segments(Section& section, Pool& pool, Bytes requested, StreamRef stream);
  Address new_segment(Section& section, Pool& pool, Bytes size, StreamRef stream);
  Extent obtain(Pool& pool, Arena& arena, Bytes size);
  std::optional<Receipt> borrow(Timeline& timeline, Bytes requested);
  Receipt admit(Pool& pool, Arena& arena, const Extent& extent, Bytes requested);
  [[noreturn]] void report_shortage(Bytes size);
  Block& find(Address address);
  void release(const Block& block);
  bool synchronize();
  void release_cache(std::optional<PoolId> only = std::nullopt);
  void release_idle(Pool& pool);
  void tell(Change::Kind kind, const Block& block) const;

  Bytes cached() const { return excess(resources_.reserved(), counters_.allocated_bytes.all.current); }
  void update_levels(const Pool* changed = nullptr);
  Receipt receipt(const Pool& pool, Range range) const;
  Counters::Events events() const;

  std::mutex mutex_;
  const Policy policy_;
  Observer observer_;
  Resources resources_;
  Room room_{resources_};
  Streams streams_;
  Pools pools_;
  DeferredFrees deferred_;
  BlockTable blocks_;
  // Segments that go back to users' allocators as soon as the lock is free.
  std::vector<std::pair<std::shared_ptr<SegmentSource>, Address>> returns_;
  Counters counters_;
  Counters::Events events_at_reset_;
};

}  // namespace mmgp
