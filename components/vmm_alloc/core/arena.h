// The free bytes that one stream may use without waiting, because their old users are ahead in its queue.
#pragma once

#include <memory>
#include <vector>

#include "components/vmm_alloc/core/device_timeline.h"
#include "components/vmm_alloc/core/habits.h"
#include "components/vmm_alloc/core/slabs.h"
#include "components/vmm_alloc/core/stream_activity.h"

namespace mmgp {

struct Arena {
  explicit Arena(Timeline& stream, Habits::Signature salt) : timeline(stream), live(salt) {}

  bool has_free(const Place& place) const {
    bool all = true;
    place.for_each_home([&](Range home) { all = all && free.contains(home); });
    return all;
  }
  // In VRAM or in RAM.
  bool has_free_anywhere(const Place& place) const;
  // Takes runs of `other` that the device has finished with, about `wanted` bytes of them. Returns how many.
  Bytes steal(Arena& other, const DeviceTimeline& device, const Pages& pages, Bytes wanted);
  // Takes all of the runs of `other` that the device has finished with.
  void absorb(Arena& other, const DeviceTimeline& device, bool in_ram);
  FreeRuns& free_where(bool in_ram) { return in_ram ? free_in_ram : free; }

  Timeline& timeline;
  FreeRuns free;         // By home address, with the device's epochs.
  FreeRuns free_in_ram;  // The same for spilled pages. They serve only what VRAM cannot.
  Slabs slabs;
  StreamActivity activity;
  Habits::Signature live;  // Of its large blocks and slabs.
};

using Arenas = std::vector<std::unique_ptr<Arena>>;

}  // namespace mmgp
