// Decides how much pinned RAM one device's pager holds, and who gives up a twin when that is full.
#pragma once

#include "components/vmm_alloc/paging/planner/agenda.h"
#include "components/vmm_alloc/paging/transfer/moves.h"

namespace mmgp::paging {

class TwinSupply {
 public:
  TwinSupply(Allocator& allocator, int device, Registry& registry, const Agenda& agenda, TwinHeap& twins, Moves& moves)
      : allocator_(allocator), device_(device), registry_(registry), agenda_(agenda), twins_(twins), moves_(moves) {}

  // Notes how far the job's tensors exceed its VRAM.
  void note_shortfall(Bytes bytes) { shortfall_ = std::max(shortfall_, bytes); }
  // Saves a storage. Unless it may wait for RAM to be pinned, it only starts that.
  bool save(Storage& storage, bool may_wait);
  // Whether a twin of this size can be had without more RAM than the shortfall warrants.
  bool is_within_allowance(Bytes size);
  // Whether the twins of all that is paged out, and of so many bytes that are arriving, leave room for others.
  bool has_room_beside(Bytes arriving) const {
    return moves_.paged_out().current + arriving <= shortfall_ + shortfall_ / 4;
  }
  // Starts to pin more if little is left.
  void stay_ahead(Bytes usual_twin = 0);
  // Gives back the RAM that no paged-out storage needs, and says whether there was any. It waits for the device.
  bool release();

 private:
  bool is_allowed(Bytes more) const;
  bool take_from_residents(Bytes size);
  bool release_empty_chunks();
  void update_accounts();

  Allocator& allocator_;
  const int device_;
  Registry& registry_;
  const Agenda& agenda_;
  TwinHeap& twins_;
  Moves& moves_;
  Bytes shortfall_ = 0;
  Bytes accounted_ = 0;
};

}  // namespace mmgp::paging
