// Decides where a large block or a slab goes, and gets the pages or the view for it. It never waits for the GPU.
#pragma once

#include <optional>
#include <vector>

#include "components/vmm_alloc/core/heap/growth_detector.h"
#include "components/vmm_alloc/core/heap/page_supply.h"

namespace mmgp {

class Placer {
 public:
  Placer(Resources& resources, VramBudget& budget, DeviceTimeline& timeline, const Policy& policy, Pages& pages,
         Views& views, const Arenas& arenas, MappingMeter& meter, bool is_private)
      : resources_(resources),
        budget_(budget),
        timeline_(timeline),
        pages_(pages),
        views_(views),
        arenas_(arenas),
        meter_(meter),
        supply_(resources, budget, policy, pages, arenas, meter, is_private),
        is_private_(is_private) {}

  // Returns a place whose bytes are free in the request's arena, or nothing if VRAM is short. If the driver fails, it
  // throws and has kept no new page or view.
  std::optional<Place> find(const BlockRequest& request);
  // Finds a place with at most so many bytes in VRAM, and the rest in RAM. It throws RamShort if RAM is
  // short, and may keep new pages if it throws.
  Place spill(const BlockRequest& request, Bytes most_in_vram);
  // Returns the place at these addresses. It does not check whether that is free, or whether there are pages at a home
  // address.
  std::optional<Place> place_at(Address address, Bytes size) const;
  void set_warming_up(bool warming_up) { supply_.set_warming_up(warming_up); }
  void keep_views() { keeps_views_ = true; }
  bool keeps_views() const { return keeps_views_; }
  std::size_t mappings_kept() const {
    return Policy::mappings_kept(pages_.count() + pages_.ram_count(), resources_.view_space().is_rationed());
  }
  // Whether pages have been taken to save time since the free ones were last released.
  bool has_extra_pages() const { return has_extra_pages_; }
  void forget_shortage() { is_short_ = false; }
  void note_pages_released() {
    has_extra_pages_ = false;
    placements_.clear();
    shared_placements_.clear();
    spill_placements_.clear();
  }

 private:
  using Site = PageSupply::Site;

  bool streams_share() const { return !is_private_ || supply_.is_warming_up(); }
  // Unless this is true, a busy stream keeps its free bytes.
  bool streams_share_all() const { return is_short_ || supply_.is_warming_up(); }
  std::optional<Place> find_for_one_stream(const BlockRequest& request);
  bool reclaim(Arena& arena, const Place& place);
  std::optional<Place> find_cached(const BlockRequest& request) const;
  std::optional<Place> find_in_views(const BlockRequest& request) const;
  std::optional<Place> grow_for_growing_series(const BlockRequest& request);
  std::optional<Place> grow_for_busy_stream(const BlockRequest& request);
  std::optional<Place> find_page_for_slab(const BlockRequest& request);
  std::optional<Place> grow_to_save_time(const BlockRequest& request);
  std::optional<Place> grow_apart_from_other_kind(const BlockRequest& request);
  std::optional<Place> grow_if_room_to_spare(const BlockRequest& request, Bytes allowed);
  std::optional<Place> make_place(const BlockRequest& request);
  std::optional<Place> grow_and_place(const BlockRequest& request, const Site& site, Bytes bytes);
  std::optional<Place> grow_if_possible(const BlockRequest& request, const Site& site, Bytes bytes);
  void note_whether_short(const Arena& arena, Bytes missing);
  bool steal(Arena& arena, Bytes wanted, bool& has_asked);
  Place stitch(const std::vector<Range>& pieces);
  Place stitch_once(const std::vector<Range>& pieces);

  Resources& resources_;
  VramBudget& budget_;
  DeviceTimeline& timeline_;
  Pages& pages_;
  Views& views_;
  const Arenas& arenas_;
  MappingMeter& meter_;
  PageSupply supply_;
  const bool is_private_;
  bool keeps_views_ = false;
  bool has_extra_pages_ = false;
  bool is_short_ = false;  // The last stream that needed more bytes could get them only from other streams.
  PlacementCache placements_;
  PlacementCache shared_placements_;
  PlacementCache spill_placements_;
  GrowthDetector growth_;
};

}  // namespace mmgp
