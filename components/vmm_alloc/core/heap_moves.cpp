// How a heap keeps the books on pages in RAM, and on those that move.
#include "components/vmm_alloc/core/heap.h"
#include "components/vmm_alloc/core/mover.h"

namespace mmgp {

Extent Heap::spill(Arena& arena, Bytes size, Bytes most_in_vram) {
  const Place found = placer_.spill(request_for(arena, size), std::min(most_in_vram, size - 1));
  occupy(arena, found);
  return {found};
}

bool Heap::is_spilled(const Place& place) const {
  bool found = false;
  for_each_part(place, [&](Range, bool in_ram) { found = found || in_ram; });
  return found;
}

void Heap::sleep(bool keep) {
  release_free_pages();
  Mover(resources_, pages_, views_).sleep(keep);
}

void Heap::wake() { Mover(resources_, pages_, views_).wake(); }

// A graph's scratch is free between its replays, and still worth having in VRAM.
void Heap::unspill(Room& room, const FreeRuns& fixed) {
  if (pages_.ram_bytes() == 0 || pages_.asleep()) return;
  if (!keeps_views()) drop_idle_views();
  Mover mover(resources_, pages_, views_);
  for (const Range page : pages_.in_ram()) {
    if (fixed.contains(page) || room.left_up_to(page.size()) < page.size()) continue;
    if (!unless_short([&] { return mover.unspill(page), true; })) return;
    Bytes used = page.size();
    for (const auto& arena : arenas_) {
      for (const Run run : arena->free_in_ram.take_all_in(page)) {
        arena->free.add(run.range, run.epoch);
        used -= run.range.size();
      }
    }
    spilled_ -= used;
    in_use_ += used;
  }
}

}  // namespace mmgp
