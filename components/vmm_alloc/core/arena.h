// The free bytes that one stream may use without waiting, because their old users are ahead in its queue.
#pragma once

#include <memory>
#include <vector>

#include "components/vmm_alloc/core/habits.h"
#include "components/vmm_alloc/core/slabs.h"
#include "components/vmm_alloc/core/timeline.h"

namespace mmgp {

struct Arena {
  explicit Arena(Timeline& stream, Habits::Signature salt) : timeline(stream), live(salt) {}

  bool has_free(const Place& place) const {
    bool all = true;
    place.for_each_home([&](Range home) { all = all && free.contains(home); });
    return all;
  }
  // Takes runs of `other` that its stream has finished with, about `wanted` bytes of them. Returns how many.
  Bytes borrow_idle(Arena& other, const Pages& pages, Bytes wanted);
  // Takes all of `other`'s runs, if this stream can be made to wait for them on the GPU.
  bool absorb(Arena& other);

  Timeline& timeline;
  FreeRuns free;  // By home address, with epochs of `timeline`.
  Slabs slabs;
  Habits::Signature live;  // Of its large blocks and slabs.
};

using Arenas = std::vector<std::unique_ptr<Arena>>;

}  // namespace mmgp
