// A heap has pages, views of them, and an arena for each stream, and accounts for every byte. It never waits for the
// GPU.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "components/vmm_alloc/core/heap/loans.h"
#include "components/vmm_alloc/core/heap/placer.h"

namespace mmgp {

class Heap {
 public:
  // A private heap has no slabs, so that a block can always be put back at its old address. Its streams share nothing
  // of their own accord, because a graph's replays leave no trace in their timelines.
  Heap(Resources& resources, VramBudget& budget, DeviceTimeline& timeline, const Policy& policy, bool is_private,
       Pages::Listener listener)
      : resources_(resources),
        timeline_(timeline),
        pages_(resources, std::move(listener)),
        views_(resources, timeline, pages_),
        placer_(resources, budget, timeline, policy, pages_, views_, arenas_, meter_, is_private),
        has_slabs_(!is_private) {}

  // From now on a view goes only with its pages: a graph may have its addresses, and those of the loans in use.
  void keep_views();
  bool keeps_views() const { return placer_.keeps_views(); }

  // During a warm-up, the heap's streams share what they have finished with, since a capture need not be on its
  // warm-up's stream. And its pages are the smallest, since a graph maps them only once.
  void set_warming_up(bool warming_up) { placer_.set_warming_up(warming_up); }

  const Arenas& arenas() const { return arenas_; }
  Arena& arena_of(Timeline& timeline) { return arenas_.of(timeline); }

  // Returns nothing if VRAM is short. If the driver fails, it throws and has kept no new page or view.
  std::optional<Extent> allocate(Arena& arena, Bytes size);
  // Returns nothing unless all of `range` is free in `arena`.
  std::optional<Extent> allocate_at(Arena& arena, Range range);
  // `arena`'s stream may reuse the bytes at once, and any other after the work that is queued on the device now.
  void free(Arena& arena, const Extent& extent);

  // Moves to `arena` every free byte that the device is known to have finished with. It returns true if it got any
  // VRAM.
  bool gather(Arena& arena);
  // There may be room again, so busy streams keep their bytes until the next shortage.
  void forget_shortage() { placer_.forget_shortage(); }
  // These two need an idle device.
  void drop_idle_views();
  void release_free_pages(bool in_ram_too = true);

  // Places a block that has at most so many bytes in VRAM. It throws RamShort if RAM is short.
  Extent spill(Arena& arena, Bytes size, Bytes most_in_vram);
  bool is_spilled(const Place& place) const { return spilled_in(place) > 0; }
  Bytes spilled_in(const Place& place) const;
  Bytes spilled() const { return usage_.spilled; }
  // These need an idle device, on which no thread may launch work (see vm/mover.h). `fixed` are pages that must stay as
  // they are.
  void sleep(bool keep);
  void wake();
  void unspill(VramBudget& budget, const FreeRuns& fixed);
  void drop_host_backups() { pages_.drop_host_backups(); }

  Loans& loans() { return loans_; }
  const Loans& loans() const { return loans_; }
  // Frees one of this heap's own blocks that is lent to this heap. For any other block, it only returns false.
  bool free_lender(Arena& arena, const Place& place);

  bool has_whole_free_page() const;
  bool has_whole_free_ram_page() const { return pages_.ram_bytes() > usage_.spilled + pages_.stranded_bytes(true); }
  bool has_cache() const { return has_whole_free_page() || slab_totals_.spares > 0 || has_whole_free_ram_page(); }
  bool has_spare_vram() const { return !pages_.asleep() && (has_whole_free_page() || slab_totals_.spares > 0); }
  bool has_spare_ram() const {
    return has_whole_free_ram_page() || pages_.has_host_backup() || (pages_.asleep() && has_whole_free_page());
  }
  // Retired views pile up when no event confirms anything.
  bool too_many_mappings() const { return !keeps_views() && views_.mappings() > 4 * placer_.mappings_kept(); }
  // Whether it has pages that only save time, and that no graph or warm-up depends on.
  bool has_extra_pages() const { return placer_.has_extra_pages() && !keeps_views() && loans_.empty(); }
  // Says now and then, while the heap has pages that only save time, that the free VRAM should be looked at.
  bool should_check_room() const {
    return allocations_ % kAllocationsBetweenChecks == 0 && has_slabs_ && placer_.has_extra_pages();
  }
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

  // Checks the invariants. `blocks` must be all those that have not been freed.
  void validate(const std::vector<Extent>& blocks) const;

 private:
  class SlabChange;

  static constexpr std::uint64_t kAllocationsBetweenChecks = 1024;

  template <class Visit>
  void for_each_part(const Place& place, Visit visit) const {
    place.for_each_home([&](Range home) { pages_.for_each_part(home, visit); });
  }
  BlockRequest request_for(Arena& arena, Bytes size) const;
  std::optional<Place> place(const BlockRequest& request);
  void release_whole_pages(FreeRuns& free);
  void occupy(Arena& arena, const Place& place);
  void vacate(Arena& arena, const Place& place);
  void leave(Arena& arena, const Place& place);
  void drop_spare_slabs();

  Resources& resources_;
  DeviceTimeline& timeline_;
  Pages pages_;
  Views views_;
  Arenas arenas_;
  MappingMeter meter_;
  Placer placer_;
  HeapUsage usage_;
  Loans loans_{timeline_, pages_, views_, arenas_, usage_};
  const bool has_slabs_;
  std::uint64_t allocations_ = 0;
  SlabTotals slab_totals_;
};

}  // namespace mmgp
