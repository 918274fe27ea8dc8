// Decides where a large block or a slab goes, and makes the pages or the view for it. It never waits for the GPU.
#pragma once

#include <optional>
#include <vector>

#include "components/vmm_alloc/core/common/policy.h"
#include "components/vmm_alloc/core/heap/arena.h"
#include "components/vmm_alloc/core/heap/growth_detector.h"
#include "components/vmm_alloc/core/vm/vram_budget.h"

namespace mmgp {

class Placer {
 public:
  struct Request {
    Arena& arena;
    Bytes size;
    Bytes peak;  // The peak of the bytes in use, with this request and without borrowed bytes.
  };

  Placer(Resources& resources, VramBudget& budget, DeviceTimeline& timeline, const Policy& policy, Pages& pages,
         Views& views, const Arenas& arenas, bool is_private)
      : resources_(resources),
        budget_(budget),
        timeline_(timeline),
        policy_(policy),
        pages_(pages),
        views_(views),
        arenas_(arenas),
        is_private_(is_private) {}

  // Returns a place whose bytes are free in the request's arena, or nothing if VRAM is short. If the driver fails, it
  // throws and has kept no new page or view.
  std::optional<Place> find(const Request& request);
  // Finds a place with at most so many bytes in VRAM, and the rest in RAM. It throws RamShort if RAM is
  // short, and may keep new pages if it throws.
  Place spill(const Request& request, Bytes most_in_vram);
  // Returns the place at these addresses. It does not check whether that is free, or whether there are pages at a home
  // address.
  std::optional<Place> place_at(Address address, Bytes size) const;
  void set_warming_up(bool warming_up) { warming_up_ = warming_up; }
  void keep_views() { keeps_views_ = true; }
  bool keeps_views() const { return keeps_views_; }
  std::size_t mappings_kept() const {
    return Policy::mappings_kept(pages_.count() + pages_.ram_count(), resources_.view_space().is_rationed());
  }
  void forget_shortage() { is_short_ = false; }
  void forget_placements() {
    placements_.clear();
    shared_placements_.clear();
    spill_placements_.clear();
  }

 private:
  struct Site {
    Address at;
    Bytes needed;  // The new pages with which the block fits there, after the free bytes just before it.
  };

  bool streams_share() const { return !is_private_ || warming_up_; }
  // Unless this is true, a busy stream keeps its free bytes.
  bool streams_share_all() const { return is_short_ || warming_up_; }
  Bytes page_size(const Request& request) const;
  std::optional<Place> find_for_one_stream(const Request& request);
  bool reclaim(Arena& arena, const Place& place);
  std::optional<Place> find_cached(const Request& request) const;
  std::optional<Place> grow_for_growing_series(const Request& request);
  std::optional<Place> grow_for_busy_stream(const Request& request);
  std::optional<Place> make_place(const Request& request);
  std::optional<Place> grow_and_place(const Request& request, Address at, Bytes bytes);
  std::optional<Place> grow_if_possible(const Request& request, Address at, Bytes bytes);
  void note_whether_short(const Arena& arena, Bytes missing);
  bool steal(Arena& arena, Bytes wanted, bool& has_asked);
  Site growth_site(const Request& request);
  Place stitch(const std::vector<Range>& pieces);
  Place stitch_once(const std::vector<Range>& pieces);
  Range add_pages(Bytes bytes, Bytes page, Residence residence);

  Resources& resources_;
  VramBudget& budget_;
  DeviceTimeline& timeline_;
  const Policy& policy_;
  Pages& pages_;
  Views& views_;
  const Arenas& arenas_;
  const bool is_private_;
  bool warming_up_ = false;
  bool keeps_views_ = false;
  bool is_short_ = false;  // The last stream that needed more bytes could get them only from other streams.
  PlacementCache placements_;
  PlacementCache shared_placements_;
  PlacementCache spill_placements_;
  GrowthDetector growth_;
};

}  // namespace mmgp
