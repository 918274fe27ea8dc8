// The free bytes that one stream may use without waiting, because their old users are ahead in its queue.
#pragma once

#include <memory>
#include <vector>

#include "components/vmm_alloc/core/heap/placement_cache.h"
#include "components/vmm_alloc/core/heap/run_index.h"
#include "components/vmm_alloc/core/heap/slabs.h"
#include "components/vmm_alloc/core/heap/stream_activity.h"
#include "components/vmm_alloc/core/streams/device_timeline.h"

namespace mmgp {

struct Arena {
  explicit Arena(Timeline& stream, PlacementCache::Signature salt) : timeline(stream), live(salt) {}

  bool has_free(const Place& place) const {
    bool all = true;
    place.for_each_home([&](Range home) { all = all && free.contains(home); });
    return all;
  }
  // Says whether all of the place's bytes are free here, in VRAM or in RAM.
  bool has_free_anywhere(const Place& place) const;
  // Takes runs of `other` that the device has finished with, about `wanted` bytes of them. Returns how many.
  Bytes steal(Arena& other, const DeviceTimeline& device, const Pages& pages, Bytes wanted);
  // Takes all of the runs of `other` that the device has finished with.
  void absorb(Arena& other, const DeviceTimeline& device, bool in_ram);
  FreeRuns& free_where(bool in_ram) { return in_ram ? free_in_ram : free; }

  Timeline& timeline;
  FreeRuns free;         // The free bytes in VRAM, by home address, with the device's epochs.
  FreeRuns free_in_ram;  // The free bytes in spilled pages. They serve only what VRAM cannot.
  RunIndex index;
  RunIndex index_in_ram;
  // No view had a free run of this size, and no bytes have come back since. It is 0 if there is no such size.
  Bytes missed_in_views = 0;
  Slabs slabs;
  StreamActivity activity;
  PlacementCache::Signature live;  // The signature of the arena's large blocks and slabs.
};

// A heap's arenas, one for each stream that it has met.
class Arenas {
 public:
  // Makes the arena if the stream has none yet.
  Arena& of(Timeline& timeline) { return last_ && &last_->timeline == &timeline ? *last_ : find_or_add(timeline); }

  std::size_t size() const { return all_.size(); }
  auto begin() const { return all_.begin(); }
  auto end() const { return all_.end(); }

 private:
  Arena& find_or_add(Timeline& timeline);

  std::vector<std::unique_ptr<Arena>> all_;
  Arena* last_ = nullptr;
};

}  // namespace mmgp
