// One device's allocator: its lock, its live blocks, and what happens when VRAM is short.
#pragma once

#include <mutex>

#include "components/vmm_alloc/core/block_table.h"
#include "components/vmm_alloc/core/counters.h"
#include "components/vmm_alloc/core/deferred_frees.h"
#include "components/vmm_alloc/core/heap.h"
#include "components/vmm_alloc/core/streams.h"

namespace mmgp {

// What an allocation or a free did, and the device's totals just after it.
struct Receipt {
  Address address{};
  Bytes size = 0;
  Bytes allocated = 0;
  Bytes reserved = 0;
  int device = 0;
};

// Every public method may be called from any thread.
class Device {
 public:
  Device(Driver& driver, int index, const Policy& policy);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  Receipt allocate(Bytes requested, StreamRef stream);
  Receipt free(Address address);
  void record_stream(Address address, StreamRef stream);
  void empty_cache();

  // Needs no lock. It says nothing about whether a block is there.
  bool covers(Address address) const { return resources_.contains(address); }
  void set_limits(const Limits& limits);
  void add_peer(int peer);

  struct Memory {
    Bytes room;
    Bytes total;
    Bytes limit;
    Bytes cached;  // Reserved, but not allocated.
  };
  Memory memory();
  Bytes largest_block(StreamRef stream);

  Counters counters();
  void note_failure();
  void reset_peaks();
  void reset_totals();
  void reset_mark();

  void validate();

 private:
  Extent obtain(Arena& arena, Bytes size);
  [[noreturn]] void report_shortage(Bytes size);
  Block& find(Address address);
  void release(const Block& block);
  Bytes cached() const { return resources_.reserved() - counters_.allocated_bytes.all.current; }
  bool synchronize();
  void release_cache();
  void update_levels();
  Receipt receipt(Range range) const;
  Counters::Events events() const;

  std::mutex mutex_;
  const Policy policy_;
  Resources resources_;
  Room room_{resources_};
  Streams streams_;
  Heap heap_{resources_, room_, policy_};
  DeferredFrees deferred_;
  BlockTable blocks_;
  Counters counters_;
  Counters::Events events_at_reset_;
};

}  // namespace mmgp
