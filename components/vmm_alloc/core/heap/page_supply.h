// Decides how many new pages a heap may take, how large they are and where they go, and creates them.
#pragma once

#include "components/vmm_alloc/core/common/policy.h"
#include "components/vmm_alloc/core/heap/arena.h"
#include "components/vmm_alloc/core/heap/mapping_meter.h"
#include "components/vmm_alloc/core/vm/vram_budget.h"

namespace mmgp {

struct BlockRequest {
  Arena& arena;
  Bytes size;
  Bytes peak;    // The peak of the bytes in use, with this request and without borrowed bytes.
  Bytes in_use;  // This is without the request.
  bool is_slab = false;
};

class PageSupply {
 public:
  struct Site {
    Range gap;
    bool is_downwards;  // New pages go at the gap's end, and not at its start.
    Bytes lead;         // The free bytes beside the new pages, which the block can use too.
    Bytes needed;       // The new pages with which the block fits there, together with those bytes.
  };

  PageSupply(Resources& resources, VramBudget& budget, const Policy& policy, Pages& pages, const Arenas& arenas,
             MappingMeter& meter, bool is_private)
      : resources_(resources),
        budget_(budget),
        policy_(policy),
        pages_(pages),
        arenas_(arenas),
        meter_(meter),
        is_private_(is_private) {}

  void set_warming_up(bool warming_up) { warming_up_ = warming_up; }
  bool is_warming_up() const { return warming_up_; }

  // Medium blocks keep apart from large ones, so that those that outlive their neighbours hold few pages. They take the
  // end of a free run and not its start, and their new pages follow one another downwards.
  bool is_medium(const BlockRequest& request) const {
    return !is_private_ && request.size < Policy::kSmallestLargeBlock;
  }
  // Says whether the run is what blocks of the other kind have left of their newest page, where their next one will go.
  bool is_rest_of_other_kind(const BlockRequest& request, Range run) const;
  // Says whether the block should rather go elsewhere: the run is such a rest, or a medium block would take the newest
  // slab's page.
  bool is_for_other_blocks(const BlockRequest& request, Range run) const {
    return (is_medium(request) && run.contains(after_slabs_ - 1)) || is_rest_of_other_kind(request, run);
  }
  Address after_slabs() const { return after_slabs_; }
  Site site_for(const BlockRequest& request);
  Bytes page_size(const BlockRequest& request) const;

  // These give the bytes of new pages that may be taken although a view would do: as a matter of course, and because
  // mapping takes too much of the job's time.
  Bytes allowance(const BlockRequest& request, Bytes beyond_it = 0) const;
  Bytes allowance_to_save_time(const BlockRequest& request);
  // What to take at the site for a block, given an allowance. A large block takes the least, so that its pages can go
  // with it. A smaller one makes the last page a full one if it can.
  Bytes rounded(const BlockRequest& request, const Site& site, Bytes least, Bytes allowed) const;
  // Says whether so many more bytes would still leave VRAM for other libraries and processes.
  bool has_room_to_spare(Bytes bytes);
  bool allows_page_for_slab(const BlockRequest& request);

  // These create pages, whose bytes the caller must account for.
  Range add(const BlockRequest& request, const Site& site, Bytes bytes);
  Range add_anywhere(Bytes bytes, Bytes page, Residence residence);
  Range add_for_slab();

 private:
  bool shares_last_granule(const BlockRequest& request, const Site& site, Bytes bytes) const;
  bool is_refilling(const BlockRequest& request) const;

  Resources& resources_;
  VramBudget& budget_;
  const Policy& policy_;
  Pages& pages_;
  const Arenas& arenas_;
  MappingMeter& meter_;
  const bool is_private_;
  bool warming_up_ = false;
  Address lowest_medium_{};  // The newest page for medium blocks starts here.
  Address after_slabs_{};    // The newest page for a slab ends here.
};

}  // namespace mmgp
