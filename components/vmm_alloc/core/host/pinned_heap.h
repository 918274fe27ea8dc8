// Divides chunks of pinned RAM among blocks of their exact sizes. It knows nothing of streams, and never pins.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "components/base/free_runs.h"
#include "components/vmm_alloc/core/common/counters.h"
#include "components/vmm_alloc/core/host/pinned_block.h"

namespace mmgp {

class PinnedHeap {
 public:
  // A block lies within one chunk, because CUDA's copies cannot span two pinned ranges.
  struct Block {
    Address on_host;
    Range place;  // The heap's own name for its bytes.
  };
  struct Chunk {
    std::unique_ptr<PinnedBlock> memory;
    Bytes size = 0;
    bool has_whole_pages = false;  // Its blocks are aligned to pages, and the others' to 512 bytes.
  };
  struct Stats {
    Stat blocks, bytes, chunks, held;
  };

  std::optional<Block> take(Bytes size);
  void give_back(const Block& block);

  // Describes the chunk that should be pinned for a block that `take` had no room for.
  Chunk plan_chunk(Bytes size);
  // Adds a chunk, and takes a block from it.
  Block add_and_take(Chunk chunk, Bytes size);
  // Hands out empty chunks, the oldest first, until at most so many bytes are held.
  std::vector<Chunk> remove_empty_chunks(Bytes most_held);

  bool may_have_empty_chunk() const { return empty_chunks_ > 0 || last_freed_; }
  // This is the most that blocks have taken at once. Resetting the statistics does not change it.
  Bytes peak() const { return peak_; }
  void forget_peak() { peak_ = stats_.bytes.current; }
  Stats& stats() { return stats_; }

 private:
  using Chunks = std::map<Address, Chunk>;  // The key is where a chunk's places begin.

  Chunks::iterator chunk_at(Address place) { return std::prev(chunks_.upper_bound(place)); }
  void add(Chunk chunk);
  Block take_from(Chunks::iterator chunk, Range run, Bytes size);
  void note_taken(Bytes size);
  void merge_last_freed();
  Bytes shared_chunk() const;

  Chunks chunks_;
  std::array<FreeRuns, 2> free_;     // The index is `has_whole_pages`.
  std::optional<Block> last_freed_;  // It stays apart for now, since the next request often has its size.
  std::size_t empty_chunks_ = 0;
  Address next_place_{};
  bool was_near_miss_ = false;
  Bytes peak_ = 0;
  Stats stats_;
};

}  // namespace mmgp
