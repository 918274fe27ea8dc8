// Puts blocks in RAM when VRAM is short even after the recovery, or ahead of a shortage that is predicted.
#pragma once

#include "components/vmm_alloc/core/pressure/reclaimer.h"

namespace mmgp {

class Spiller {
 public:
  Spiller(DeviceState& state, Reclaimer& reclaimer) : state_(state), reclaimer_(reclaimer) {}

  void set_mode(Spill spill);

  // Whether blocks of this size in this pool are learned from, and may be spilled ahead of a shortage.
  bool predicts(const Pool& pool, Bytes size) const {
    return state_.spill == Spill::kAhead && size > kLargestSmallBlock && pool.is_main();
  }
  // These two are only for blocks of which `predicts` is true.
  void note_allocation(Block& block);
  void note_free(const Block& block) { predictor_.note_free(block.birth); }
  void forget_predictions() { predictor_.forget(); }

  // Places a block of the main pool partly in RAM, if it is predicted to live through a shortage.
  std::optional<Extent> spill_ahead(Arena& arena, Bytes size);
  // Serves a request that has just failed, or throws OutOfMemory.
  Block& spill(Pool& pool, Arena& arena, Bytes requested);
  // Moves spilled blocks to VRAM, and returns their bytes. No thread may launch work on those blocks meanwhile.
  Bytes unspill();
  // Whether a request is several times as large as the largest live block.
  bool is_outsized(Bytes size);

 private:
  Block& spill_to_ram(Pool& pool, Arena& arena, Bytes requested);
  Block& spill_whole(Pool& pool, Timeline& timeline, Bytes requested);
  Bytes note_capacity();

  DeviceState& state_;
  Reclaimer& reclaimer_;
  LifetimePredictor predictor_;
};

}  // namespace mmgp
