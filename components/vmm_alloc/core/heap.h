// Pages, the views of them, and one arena for each stream: keeps the books on every byte. It never waits for the GPU.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "components/vmm_alloc/core/loan.h"
#include "components/vmm_alloc/core/placer.h"

namespace mmgp {

class Heap {
 public:
  // A private heap has no slabs, so that a block can always be put back at its old address. Its streams share nothing
  // of their own accord, because a graph's replays leave no trace in their timelines.
  Heap(Resources& resources, Room& room, DeviceTimeline& timeline, const Policy& policy, bool is_private,
       Pages::Listener listener)
      : resources_(resources),
        timeline_(timeline),
        pages_(resources, std::move(listener)),
        views_(resources, timeline, pages_),
        placer_(resources, room, timeline, policy, pages_, views_, arenas_, is_private),
        has_slabs_(!is_private) {}

  // From now on a view goes only with its pages: a graph may have its addresses, and those of the loans in use.
  void keep_views();
  bool keeps_views() const { return placer_.keeps_views(); }

  // Meanwhile its streams share what they have finished with, since a capture need not be on its warm-up's stream. And
  // its pages are the smallest, since a graph maps them only once.
  void set_warming_up(bool warming_up) { placer_.set_warming_up(warming_up); }

  const Arenas& arenas() const { return arenas_; }
  Arena& arena_of(Timeline& timeline);

  // Nothing if VRAM is short. If the driver fails, it throws and has kept no new page or view.
  std::optional<Extent> allocate(Arena& arena, Bytes size);
  // Nothing unless all of `range` is free in `arena`.
  std::optional<Extent> allocate_at(Arena& arena, Range range);
  // `arena`'s stream may reuse the bytes at once, and any other after the work that is queued on the device now.
  void free(Arena& arena, const Extent& extent);

  // Moves to `arena` every free byte that the device is known to have finished with. True if it got any VRAM.
  bool gather(Arena& arena);
  // There may be room again, so busy streams keep their bytes until the next shortage.
  void forget_shortage() { placer_.forget_shortage(); }
  // These two need an idle device.
  void drop_idle_views();
  void release_free_pages(bool in_ram_too = true);

  // In heap_moves.cpp. `spill` throws RamShort if RAM is short.
  Extent spill(Arena& arena, Bytes size, Bytes most_in_vram);
  bool is_spilled(const Place& place) const;
  Bytes spilled() const { return spilled_; }
  // These need an idle device, and mover.h's care. `fixed` are pages that must stay as they are.
  void sleep(bool keep);
  void wake();
  void unspill(Room& room, const FreeRuns& fixed);
  void drop_standbys() { pages_.drop_standbys(); }

  // In heap_loans.cpp. The caller keeps a lender alive until its loan is repaid.
  Loan* find_loan(Address lender);
  Loan& add_loan(const Heap& owner, const Place& block, Timeline& user);
  // `arena`'s stream is behind the lender's users.
  void open_loan(Loan& loan, Arena& arena);
  void close_loan(Address lender);
  void close_loans();
  // Frees one of this heap's own blocks, unless it is not lent to this heap.
  bool free_lender(Arena& arena, const Place& place);
  bool in_closed_loan(const Place& place) const;
  bool can_repay(bool graphs_are_gone) const;
  // Needs an idle device. Returns the lender, which may be 0, or nothing if every loan is in use.
  std::optional<Address> repay_a_loan(bool graphs_are_gone);

  bool has_whole_free_page() const;
  bool has_whole_free_ram_page() const { return pages_.ram_bytes() > spilled_ + pages_.stranded_bytes(true); }
  bool has_cache() const { return has_whole_free_page() || slab_totals_.spares > 0 || has_whole_free_ram_page(); }
  bool has_spare_vram() const { return !pages_.asleep() && (has_whole_free_page() || slab_totals_.spares > 0); }
  bool has_spare_ram() const {
    return has_whole_free_ram_page() || pages_.has_standby() || (pages_.asleep() && has_whole_free_page());
  }
  // Retired views pile up when no event confirms anything.
  bool too_many_mappings() const { return !keeps_views() && views_.mappings() > 4 * placer_.mappings_kept(); }
  // The largest block that `arena` could have if `room` bytes of new pages were allowed.
  Bytes largest_block(const Arena& arena, Bytes room) const;

  const Pages& pages() const { return pages_; }
  const Views& views() const { return views_; }
  std::size_t free_runs() const;

  struct SlabTotals {
    std::size_t slabs = 0;
    std::size_t spares = 0;
    std::size_t free_runs = 0;
    Bytes free_bytes = 0;
  };
  const SlabTotals& slab_totals() const { return slab_totals_; }

  // `blocks` are all those that have not been freed.
  void validate(const std::vector<Extent>& blocks) const;

 private:
  class SlabChange;

  template <class Visit>
  void for_each_part(const Place& place, Visit visit) const {
    place.for_each_home([&](Range home) { pages_.for_each_part(home, visit); });
  }
  Placer::Request request_for(Arena& arena, Bytes size) const;
  std::optional<Place> place(Arena& arena, Bytes size);
  void release_whole_pages(FreeRuns& free);
  void occupy(Arena& arena, const Place& place);
  void vacate(Arena& arena, const Place& place);
  void leave(Arena& arena, const Place& place);
  void drop_spare_slabs();
  std::optional<Place> place_outside_loans(Arena& arena, Bytes size);
  bool order_after(Loan::Use use, Timeline& stream);
  void withhold(Loan& loan);
  void withhold_closed(const Place& freed);
  void pass_on(Loan& loan);
  void pass_on(Loan::Estate& estate, Range home, Arena& arena);
  bool can_repay(const Loan& loan, bool graphs_are_gone) const;
  bool is_behind_estate(Range pages) const;
  void take_free(Range range, const std::function<void(Arena&, Run)>& visit);
  void note_use(Range range, bool in_use);

  Resources& resources_;
  DeviceTimeline& timeline_;
  Pages pages_;
  Views views_;
  Arenas arenas_;
  Placer placer_;
  std::vector<Loan> loans_;
  const bool has_slabs_;
  Arena* last_arena_ = nullptr;
  std::uint64_t allocations_ = 0;
  SlabTotals slab_totals_;
  Bytes in_use_ = 0;  // Apart from what is spilled.
  Bytes spilled_ = 0;
  Bytes peak_in_use_ = 0;  // Since pages were last released.
};

}  // namespace mmgp
