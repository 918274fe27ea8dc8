// The pinned RAM in which storages have their twins. It is kept, because pinning is slow.
//
// A twin that is given back can be taken again at once. Its next writer is a copy on the outgoing stream, which follows
// all that the job has queued.
#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>

#include "components/base/free_runs.h"

namespace mmgp::paging {

struct Twin {
  Address on_host;
  Address on_device;
  Range place;  // The heap's own name for its bytes.
};

class TwinHeap {
 public:
  // A twin lies within one chunk, because CUDA's copies cannot span two pinned ranges.
  struct Chunk {
    Address on_host;
    Address on_device;
    Bytes size;
    std::shared_ptr<void> memory;
  };
  // Pins a chunk, on any thread, or throws.
  using Source = std::function<Chunk(Bytes size)>;

  TwinHeap(Source source, std::launch launch) : source_(std::move(source)), launch_(launch) {}

  // The size of the chunk that is pinned for a twin.
  static Bytes chunk_for(Bytes twin);
  std::optional<Twin> take(Bytes size);
  void give_back(const Twin& twin) { free_.add(twin.place); }
  bool has_room_for(Bytes size);

  // Starts to pin, on another thread, a chunk that would hold a twin of this size. It does nothing while one is under
  // way, or if the last one failed.
  void grow_ahead(Bytes size);
  // Waits for the chunk that is under way, and returns false if there is none.
  bool finish_growing();
  // Pins a chunk for a twin of this size, and returns false if RAM is short.
  bool grow(Bytes size);
  bool has_empty_chunk() const;
  // No queued work may use an empty chunk.
  void release_empty_chunks();

  Bytes held() const { return held_; }
  Bytes unused() const { return free_.total(); }

 private:
  void add(Chunk chunk);
  void collect();

  const Source source_;
  const std::launch launch_;
  std::map<Address, Chunk> chunks_;  // The key is where the chunk's places begin.
  FreeRuns free_;
  Address next_place_{};
  Bytes held_ = 0;
  bool was_refused_ = false;
  std::future<Chunk> growing_;
};

}  // namespace mmgp::paging
