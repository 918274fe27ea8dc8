// One device's allocator: its lock, its live blocks, and what happens when VRAM is short.
#pragma once

#include <mutex>

#include "components/vmm_alloc/core/block_table.h"
#include "components/vmm_alloc/core/deferred_frees.h"
#include "components/vmm_alloc/core/exports.h"
#include "components/vmm_alloc/core/imports.h"
#include "components/vmm_alloc/core/neighbours.h"
#include "components/vmm_alloc/core/output_plan.h"
#include "components/vmm_alloc/core/pools.h"
#include "components/vmm_alloc/core/shortage_text.h"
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
  Bytes fresh_spill = 0;  // Memory outside the VRAM that had to be taken for it.
};

// What the calling thread asks for. A route, other than a warm-up's, comes before a region, and so does `plain`.
struct Wishes {
  bool plain = false;  // An ordinary allocation of the driver's.
  std::uint64_t region = 0;
};

// How far an allocation may go.
enum class Reach { kVram, kVramOrAhead, kRam };

// Every public method may be called from any thread.
class Device {
 public:
  using Serial = std::uint64_t;

  Device(Driver& driver, int index, const Policy& policy, Captures& captures, Ram& ram);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // kRam is for a request that has just failed, and does not repeat the recovery.
  Receipt allocate(Bytes requested, StreamRef stream, Wishes wishes, Reach reach);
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
  // The same for pages alone, which gives the peer no context.
  void grant_peer(int peer);
  void set_observer(Observer observer);
  // Waits until all of its work has run. False if a capture forbids that.
  bool wait_until_idle();

  // See neighbours.h. True if there is more room afterwards.
  bool ask_neighbours(Bytes size, bool could_spill);
  // Another allocator of this process is about to take `size` bytes, or an unknown number if that is 0. The cache goes
  // back if it may be in the way. False if the limit does not allow that size.
  bool make_way(Bytes size);
  // It counts in the statistics and against the limit, as if it were this device's own.
  void set_inherited(const Inherited& now);

  // In device_spill.cpp.
  void set_spill(Spill spill);
  void release_spare_ram();
  // Whether a request is several times the largest live block.
  bool is_outsized(Bytes size);
  // Returns the bytes of blocks that have come to VRAM. No thread may launch work on spilled blocks meanwhile.
  Bytes unspill();

  // In device_regions.cpp. Each returns the VRAM that has changed hands. No thread may launch work on the region
  // meanwhile. If one throws, the region is as it was.
  Bytes sleep(PoolId region, bool keep);
  Bytes wake(PoolId region);
  // Throws what `sleep` would, as far as that can be known. True if the region is here and awake.
  bool prepare_sleep(PoolId region);

  // In device_graphs.cpp.
  void open_route(Route route);
  void retain_pool(PoolId id, std::shared_ptr<SegmentSource> source = nullptr);
  // A plan is a user of its pool, and an owner of its outputs.
  Serial open_plan(PoolId pool);
  void bind_output(Serial plan, Address address);
  void close_plan(Serial plan);
  template <class Action>
  auto with_plan(Serial plan, Action action) {
    const std::lock_guard lock(mutex_);
    return action(plan_at(plan));
  }

  // In device_lending.cpp. A watch owns its block until `note_death`, which lends the block to the calling thread's
  // warm-up or capture. There is none unless `bytes` are all of a block that could be lent.
  std::optional<Serial> watch(Range bytes, StreamRef stream);
  void note_death(Serial serial);
  // Closes the loan. False if there was none.
  bool end_watch(Serial serial);
  bool has_other_streams(Address address);
  void wait_for_other_streams(Address address, StreamRef stream);
  // The bytes behind a part of a block, in order, each by the one address that all of its aliases have in common.
  std::vector<Range> backing(Range range);

  // In device_sharing.cpp.
  // Returns the block's secret, which is `secret` unless it has one already.
  std::uint64_t mark_shared(Address address, std::uint64_t secret);
  Exports& exports() { return exports_; }
  Address open_import(const ForeignBlock& block);
  // Waits for the device, or else unmaps after the next wait.
  void close_import(Address address);

  // In device_reports.cpp.
  struct Memory {
    Bytes room;
    Bytes total;
    Bytes limit;
    Bytes cached;  // Reserved, but not allocated.
    Bytes allocated;
  };
  Memory memory();
  Bytes largest_block(StreamRef stream);
  // The live block that starts at this address.
  std::optional<Piece> block_at(Address address);
  // By address.
  std::vector<Piece> pieces();
  std::size_t count_blocks(PoolId pool);

  Counters counters();
  // Counts an out-of-memory error, and gives the figures for its message.
  Shortage note_failure();
  void reset_peaks();
  void reset_totals();
  void reset_mark();

  void validate();

 private:
  class Section;
  struct Watch {
    Address address{};
    StreamRef stream;
    bool alive = true;  // One that is dead stays only if it led to a loan.
    bool ended = false;
  };

  Pool& pool_for(StreamRef stream, Wishes wishes);
  Receipt allocate_in(Section& section, Pool& pool, Bytes requested, StreamRef stream, Reach reach);
  Receipt allocate_in_pages(Pool& pool, Bytes requested, StreamRef stream, Reach reach);
  Receipt allocate_in_segments(Section& section, Pool& pool, Bytes requested, StreamRef stream);
  Address new_segment(Section& section, Pool& pool, Bytes size, StreamRef stream);
  Receipt admit(Pool& pool, Arena& arena, const Extent& extent, Bytes requested);
  [[noreturn]] void report_shortage(Bytes size, bool could_spill = false);
  Block& find(Address address);
  Receipt disown(Block& block);
  void release(const Block& block);
  void note_released(const Block& block);
  bool synchronize();
  void tell(Change::Kind kind, const Block& block) const;
  void tell_inherited() const;

  // In device_recovery.cpp.
  std::optional<Extent> obtain(Pool& pool, Arena& arena, Bytes size);
  bool wait_could_help(const Pool& pool, const Arena& arena);
  std::optional<Receipt> borrow(Timeline& timeline, Bytes requested);
  void release_cache(std::optional<PoolId> only = std::nullopt);
  void release_dead_pools(const Pool& except);
  void release_idle(Pool& pool, bool in_ram_too = true);

  std::optional<Extent> spill_ahead(Arena& arena, Bytes size);
  Receipt spill(Pool& pool, Arena& arena, Bytes requested);
  Receipt spill_to_ram(Pool& pool, Arena& arena, Bytes requested);
  Receipt spill_whole(Pool& pool, Timeline& timeline, Bytes requested);
  void free_whole_spill(const Pool& pool, Range range);
  bool drop_spare_ram();
  Bytes note_capacity();
  bool foresees(const Pool& pool, Bytes size) const {
    return spill_ == Spill::kAhead && size > kLargestSmallBlock && pool.id == kMainPool;
  }
  void wait_for_a_move();
  void prepare_sleep(const Pool* pool);

  void retain(PoolId id, std::shared_ptr<SegmentSource> source);
  OutputPlan& plan_at(Serial plan);
  std::optional<Receipt> planned_output(const Pool& pool, Bytes requested, StreamRef stream);
  bool lend(Address address, StreamRef hint);
  void close_loans_of(Address lender);
  void keep_for_loans(const Block& block);
  void repay_loans();

  // At least what a wait could free: lent bytes may be allocated twice.
  Bytes cached() const {
    const Levels& others = pools_.private_levels();
    const Bytes elsewhere = others.borrowed + others.driver_spilled + others.asleep + counters_.spilled.current;
    return excess(resources_.reserved() + elsewhere, counters_.allocated_bytes.all.current);
  }
  void update_levels(const Pool* changed = nullptr);
  Receipt receipt(const Pool& pool, Range range) const;
  Counters::Events events() const;

  std::mutex mutex_;
  const Policy policy_;
  Observer observer_;
  Resources resources_;
  Room room_{resources_};
  Neighbours neighbours_{resources_, room_};
  Captures& captures_;
  Streams streams_;
  DeviceTimeline timeline_{resources_.driver(), streams_, captures_};
  Pools pools_;
  DeferredFrees deferred_;
  BlockTable blocks_;
  std::map<Address, Block> freed_lenders_;  // Their bytes go back when their loans are repaid.
  Exports exports_{resources_.driver(), resources_.device()};
  std::map<Address, std::unique_ptr<PinnedBlock>> whole_spills_;
  Spill spill_ = Spill::kOff;
  Foresight foresight_;
  Imports imports_{resources_};
  std::map<Serial, OutputPlan> plans_;
  std::map<Serial, Watch> watches_;
  Serial last_serial_ = 0;
  // Segments that go back to users' allocators as soon as the lock is free.
  std::vector<std::pair<std::shared_ptr<SegmentSource>, Address>> returns_;
  Inherited inherited_;
  Counters counters_;
  Counters::Events events_at_reset_;
};

}  // namespace mmgp
