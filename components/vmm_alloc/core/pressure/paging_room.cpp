#include "components/vmm_alloc/core/pressure/paging_room.h"

namespace mmgp {

PagingRoom::Levels PagingRoom::levels(StreamRef stream, bool asks_driver) {
  const Heap& main = state_.pools.main().heap;
  const Counters& counters = state_.counters;
  VramBudget& budget = state_.budget;
  Levels now{counters.allocated_bytes.all.current, asks_driver ? budget.left() : budget.left_as_last_seen(),
             excess(counters.active_bytes.all.current, counters.allocated_bytes.all.current),
             excess(state_.resources.reserved(), budget.limit()), excess(main.pages().ram_bytes(), main.spilled())};
  if (asks_driver && now.free == 0 && budget.lacks_headroom()) now.overdrawn += budget.headroom() / 2;
  Bytes own = 0;
  Bytes others = 0;
  for (const auto& arena : main.arenas()) {
    (arena->timeline.stream().handle == stream.handle ? own : others) += arena->free.total();
  }
  const Bytes stranded = main.pages().stranded_bytes();
  now.free += excess(own, stranded);
  now.recoverable += excess(others, excess(stranded, own));
  state_.pools.for_each([&](const Pool& pool) {
    if (!pool.is_main() && pool.is_dead() && pool.references == 0 && pool.has_spare_vram())
      now.recoverable += pool.stats().bytes;
  });
  return now;
}

void PagingRoom::add_paged_out(Bytes requested) {
  const Bytes size = round_up(requested, kAlignment);
  Counters& counters = state_.counters;
  state_.paged_out = {state_.paged_out.blocks + 1, state_.paged_out.allocated + size};
  for (SplitStat* stat : {&counters.blocks, &counters.active_blocks}) stat->add(false, 1);
  for (SplitStat* stat : {&counters.allocated_bytes, &counters.active_bytes}) stat->add(false, size);
  counters.requested_bytes.add(false, requested);
}

void PagingRoom::remove_paged_out(Bytes requested) {
  const Bytes size = round_up(requested, kAlignment);
  Counters& counters = state_.counters;
  state_.paged_out = {state_.paged_out.blocks - 1, state_.paged_out.allocated - size};
  for (SplitStat* stat : {&counters.blocks, &counters.active_blocks}) stat->remove(false, 1);
  for (SplitStat* stat : {&counters.allocated_bytes, &counters.active_bytes}) stat->remove(false, size);
  counters.requested_bytes.remove(false, requested);
}

void PagingRoom::free_paged_out(Address alias, Bytes requested, StreamRef stream) {
  remove_paged_out(requested);
  if (state_.observer) {
    state_.observer({Change::Kind::kFreedWhilePagedOut, alias, requested, stream, kMainPool,
                     state_.counters.allocated_bytes.all.current, state_.resources.reserved()});
  }
}

void PagingRoom::resize_twin_heap(Bytes from, Bytes to) {
  Stat& held = state_.resources.spill_pages();
  held.set(held.current + to - from);
}

}  // namespace mmgp
