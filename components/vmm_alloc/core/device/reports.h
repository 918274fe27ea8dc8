// One device's figures and lists of blocks, and the check of its invariants.
#pragma once

#include "components/vmm_alloc/core/common/oom_message.h"
#include "components/vmm_alloc/core/graphs/lending.h"

namespace mmgp {

class Reports {
 public:
  struct Memory {
    Bytes room;  // What the allocator may still take from the driver.
    Bytes total;
    Bytes limit;
    Bytes cached;  // What is reserved but not allocated.
    Bytes allocated;
  };

  Reports(DeviceState& state, const Lending& lending) : state_(state), lending_(lending) {}

  Memory memory();
  // This does not ask the driver. A request that has failed has just done that.
  Memory memory_as_last_seen();
  // The largest block that this stream could have now, without a wait.
  Bytes largest_block(StreamRef stream);
  // Describes the live block that starts at this address, if there is one.
  std::optional<BlockInfo> block_at(Address address);
  // Lists the blocks and the free runs, by address.
  std::vector<BlockInfo> all_blocks();
  std::size_t count_blocks(PoolId pool);

  Counters counters();
  // Counts an out-of-memory error, and returns the figures for its message.
  Shortage note_failure();
  void reset_peaks();
  void reset_totals();
  void reset_mark();

  void validate();

 private:
  Counters::Events events() const;

  DeviceState& state_;
  const Lending& lending_;
  Counters::Events events_at_reset_;
};

}  // namespace mmgp
