// The steps by which one device's storages move. Each is ordered by streams, and none makes the CPU wait for the GPU.
//
// A step that returns false has left the storage right where it is. Nothing here decides what should move.
#pragma once

#include "components/vmm_alloc/core/common/counters.h"
#include "components/vmm_alloc/paging/transfer/registry.h"

namespace mmgp::paging {

enum class Fetch { kStarted, kNoRoom, kFailed };

class Moves {
 public:
  Moves(Allocator& allocator, int device, Registry& registry, Bus& bus, TwinHeap& twins)
      : allocator_(allocator),
        device_(allocator.device(device)),
        index_(device),
        registry_(registry),
        bus_(bus),
        twins_(twins) {}

  // Starts to copy a resident storage to a twin, if the heap has room for one.
  bool save(Storage& storage);
  // Points a saved storage to its twin, and frees its block. The caller must have retained it.
  bool drop(Storage& storage);
  // Gives a storage that is away a block, and starts to fill that.
  Fetch fetch(Storage& storage, bool may_spill = false);
  // Points an arriving storage to its block. The caller must have retained it.
  void settle(Storage& storage);
  // Gives up the copy that the storage does not point to, as before a write.
  void discard_spare_copy(Storage& storage);
  // Leaves the storage where it points, for good. `is_now` is as for Registry::note_fixed.
  void fix(Storage& storage, const char* reason, bool is_now);
  // Fixes a storage whose address was taken unannounced.
  void fix_taken(Storage& storage);
  // Frees what a dead storage had, apart from a block that it pointed to. It returns that block, or else 0.
  Address bury(Storage& storage);

  // With this on, a block is overwritten as it is dropped, so that whoever still uses it gets wrong results at once.
  void set_checking(bool checking) { is_checking_ = checking; }
  Stat& paged_out() { return paged_out_; }

 private:
  void outlast_other_streams(Storage& storage);
  void await(Storage& storage);
  void follow_unknown_streams(Storage& storage);
  void free_block(Storage& storage);
  void free_twin(Storage& storage);

  Allocator& allocator_;
  Device& device_;
  const int index_;
  Registry& registry_;
  Bus& bus_;
  TwinHeap& twins_;
  bool is_checking_ = false;
  Stat paged_out_;
};

}  // namespace mmgp::paging
