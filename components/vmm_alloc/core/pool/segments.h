// Blocks in whole allocations of somebody else's: a user's allocator, or the driver's ordinary one. Nothing in them is
// ever mapped twice or moved, so they can be registered and exported.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "components/vmm_alloc/core/heap/arena.h"
#include "components/vmm_alloc/core/host/pinned_block.h"

namespace mmgp {

// A user's allocator. It may run Python, so it is called with no lock held. It gives the address 0 if it is short.
struct SegmentSource {
  std::function<Address(Bytes size, StreamHandle stream)> allocate;
  std::function<void(Address address)> free;
};

class Segments {
 public:
  struct Segment {
    Range range;
    Arena* arena = nullptr;  // Its bytes serve this stream alone.
    std::uint64_t serial = 0;
    FreeRuns free;
    std::unique_ptr<PinnedBlock> pinned;  // The memory of a segment in RAM, which goes when the segment is removed.

    bool unused() const { return free.total() == range.size(); }
  };

  struct Totals {
    std::uint64_t segments = 0;
    std::uint64_t unused = 0;
    Bytes bytes = 0;
    Bytes used = 0;
    std::uint64_t stranded_runs = 0;  // These two count what is free in the segments that are in use.
    Bytes stranded = 0;
  };

  // With no source, the segments are the driver's ordinary allocations.
  explicit Segments(std::shared_ptr<SegmentSource> source) : source_(std::move(source)) {}

  const std::shared_ptr<SegmentSource>& source() const { return source_; }
  // From now on a segment holds one block.
  void forbid_splitting();
  // There must be no segment yet.
  void allow_splitting() { splits_ = true; }
  Bytes size_for(Bytes block) const;

  void add(Range range, Arena& arena, std::uint64_t serial, std::unique_ptr<PinnedBlock> pinned = nullptr);
  std::optional<Range> take(const Arena& arena, Bytes size);
  bool take_at(const Arena& arena, Range range);
  void give_back(Range range);
  std::vector<Range> remove_unused();

  const Totals& totals() const { return totals_; }
  const Segment& around(Address address) const { return by_end_.upper_bound(address)->second; }
  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& [end, segment] : by_end_) visit(segment);
  }

 private:
  // Puts a segment in the totals and the index, or takes it out. It must be out while it changes.
  void enter(const Segment& segment, bool is_in);
  void take_from(Segment& segment, Range range);

  std::shared_ptr<SegmentSource> source_;
  bool splits_ = source_ != nullptr;
  std::map<Address, Segment> by_end_;
  // Each segment that can take a block is here, by its arena, its largest free run and its end.
  std::set<std::tuple<const Arena*, Bytes, Address>> by_room_;
  Totals totals_;
};

}  // namespace mmgp
