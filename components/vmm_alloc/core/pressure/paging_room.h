// The device's side of paging: how much room there is, and the accounts of the tensors that have given theirs up.
#pragma once

#include "components/vmm_alloc/core/pool/device_state.h"

namespace mmgp {

class PagingRoom {
 public:
  struct Levels {
    Bytes allocated;    // This includes what is paged out.
    Bytes free;         // What a block of the main pool could have at once: wholly free pages, and new ones.
    Bytes recoverable;  // What only a wait for the device would free.
    Bytes overdrawn;    // How far the limit or the headroom is broken.
    Bytes spare_ram;    // Pages in RAM that hold nothing.
  };

  explicit PagingRoom(DeviceState& state) : state_(state) {}

  void set_paged(bool is_paged) { state_.budget.set_paged(is_paged); }
  // Unless it is told to ask the driver, it goes by the driver's last answer.
  Levels levels(StreamRef stream, bool asks_driver);

  // A paged-out tensor counts as allocated from the first call until the second.
  void add_paged_out(Bytes requested);
  void remove_paged_out(Bytes requested);
  // Notes the death of a paged-out tensor.
  void free_paged_out(Address alias, Bytes requested, StreamRef stream);
  // Notes that the pager's pinned RAM has changed its size.
  void resize_twin_heap(Bytes from, Bytes to);

 private:
  DeviceState& state_;
};

}  // namespace mmgp
