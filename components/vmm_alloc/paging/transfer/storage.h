// A storage that the pager tracks: the bytes of a tensor and of all its views.
#pragma once

#include <set>

#include "components/vmm_alloc/paging/forecast/pattern.h"
#include "components/vmm_alloc/paging/transfer/bus.h"
#include "components/vmm_alloc/paging/transfer/twin_heap.h"

namespace mmgp::paging {

struct Storage;

struct SoonerFirst {
  bool operator()(const Storage* one, const Storage* other) const;
};
using Queue = std::set<Storage*, SoonerFirst>;

// A storage is *resident* if it points to its block, *away* if it has none, and *arriving* if a fetch has given it a
// block but it still points to its twin. What it points to always has its contents, so a reader that nobody announced
// is right, if slow.
struct Storage : Pattern, std::enable_shared_from_this<Storage> {
  bool is_resident() const { return !points_to_twin; }
  bool is_away() const { return block == Address{}; }
  bool is_arriving() const { return points_to_twin && !is_away(); }
  Address address() const { return points_to_twin && twin ? twin->on_device : block; }
  // The name by which the allocator's observers know it while it is away. No block has an odd address.
  Address alias() const { return Address{2 * serial + 1}; }

  const void* key = nullptr;    // The framework's name for it.
  std::shared_ptr<void> owner;  // The framework's handle, which must not be destroyed under the pager's lock.
  StreamRef home;               // The stream on which it was allocated.

  Address block{};
  std::optional<Twin> twin;  // If there is one, it has the contents, at least once `copy` is done.
  Copy copy;
  bool points_to_twin = false;
  bool is_spilled = false;  // Its block is partly in RAM.
  bool has_moved = false;
  bool has_left_home = false;        // It has been used on another stream.
  bool has_unknown_streams = false;  // Work on it may be queued on a stream that the pager does not know.

  int operators = 0;                    // The operators that are using it now.
  int holds = 0;                        // Those, and the others who may still use the address that they were given.
  bool is_compared = false;             // Somebody is telling tensors apart by their addresses.
  std::optional<std::size_t> fixed_by;  // The site that has fixed it in place for good.
  bool is_dying = false;                // It could not be watched again, because another thread is freeing it.
  bool is_dead = false;
  std::uint64_t last_operator = 0;

  NextUse next;
  Queue* queue = nullptr;
  Queue::iterator in_queue;
  bool is_queued_as_arriving = false;
  std::uint64_t passed_over_in = 0;  // The latest search for room that has looked at it.
  bool is_chosen = false;            // The present search is about to evict it.
};

inline bool SoonerFirst::operator()(const Storage* one, const Storage* other) const {
  return std::pair(one->next.due, one->serial) < std::pair(other->next.due, other->serial);
}

}  // namespace mmgp::paging
