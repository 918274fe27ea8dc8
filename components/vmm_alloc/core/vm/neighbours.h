// Asks the other libraries in this process for VRAM.
//
// Some fill the card with a cache of their own, and give VRAM back when they see an ordinary allocation that would not
// fit. ComfyUI's comfy-aimdo is one. They do not watch for new pages, so an ordinary allocation is made and freed.
#pragma once

#include "components/vmm_alloc/core/vm/vram_budget.h"

namespace mmgp {

class Neighbours {
 public:
  Neighbours(Resources& resources, VramBudget& budget) : resources_(resources), budget_(budget) {}

  // Returns true if there is more room afterwards. No stream may be capturing. A job that spills is short as a matter
  // of routine, and asks more and more rarely while nobody answers.
  bool ask_for(Bytes size, bool is_routine);

 private:
  Resources& resources_;
  VramBudget& budget_;
  unsigned pause_ = 0;  // The length of the present pause, counted in shortages.
  unsigned skipped_ = 0;
};

}  // namespace mmgp
