// Finds VRAM for a request when the device is short of it, and gives back what the pools can spare.
#pragma once

#include "components/vmm_alloc/core/graphs/lending.h"
#include "components/vmm_alloc/core/vm/neighbours.h"

namespace mmgp {

class Reclaimer {
 public:
  // A segment of a user's allocator that is no longer needed.
  using UserSegment = std::pair<std::shared_ptr<SegmentSource>, Address>;

  Reclaimer(DeviceState& state, Lending& lending) : state_(state), lending_(lending) {}

  // Allocates from the pool's heap. If that fails, it frees what it can and tries again. It returns nothing if VRAM is
  // still short.
  std::optional<Extent> allocate_or_recover(Pool& pool, Arena& arena, Bytes size);
  // Serves a request of the main pool's from a MemPool that has `use_on_oom`. It returns null if none can.
  Block* fall_back_to_pool(Timeline& timeline, Bytes requested);
  // Asks the process's other libraries for VRAM (see vm/neighbours.h), and says whether there is more room now.
  bool ask_neighbours(Bytes size, bool could_spill);
  // Another allocator of this process is about to take `size` bytes, or an unknown number if that is 0. The cache goes
  // back if it may be in the way. It returns false if the limit does not allow that size.
  bool make_way(Bytes size);

  // Gives back what the main pool and the released ones can spare, or only what one of them can.
  void release_cache(std::optional<PoolId> only = std::nullopt);
  void shrink_to_limit();
  // Gives back the main pool's cache if other libraries or processes have nearly filled the GPU.
  void release_cache_if_crowded();
  // Gives back the pinned RAM that holds nothing. It returns false if there is none, or if a capture forbids it.
  bool release_spare_ram();
  // These two need an idle device. The first leaves pages in RAM alone, because they are slow to create.
  void release_dead_pools(const Pool& except);
  void release_idle(Pool& pool, bool in_ram_too = true);

  // A user's allocator may run Python, so Device gives these back to it with the lock released.
  bool has_user_segments() const { return !user_segments_.empty(); }
  std::vector<UserSegment> take_user_segments() { return std::exchange(user_segments_, {}); }

 private:
  bool wait_could_help(const Pool& pool, const Arena& arena);

  DeviceState& state_;
  Lending& lending_;
  Neighbours neighbours_{state_.resources, state_.budget};
  std::vector<UserSegment> user_segments_;
};

}  // namespace mmgp
