// The streams that one device's allocator has met, other devices' included.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <thread>
#include <tuple>

#include "components/vmm_alloc/core/streams/timeline.h"

namespace mmgp {

class Streams {
 public:
  Streams(Driver& driver, int device, Captures& captures)
      : driver_(driver), captures_(captures), device_(device), devices_{device} {}

  // A peer's streams can use this device's memory without ever being named to the allocator.
  void add_peer(int peer) { peers_.insert(peer); }
  // The devices whose work may use this device's memory.
  const std::set<int>& devices();
  // Says whether PyTorch has announced a capture on one of these devices. This makes no driver call.
  bool capture_is_announced() const;
  // Says whether a capture is announced, or a stream is found to be capturing without an announcement.
  bool may_be_capturing();
  // Waits until all work on `devices()` has run. It returns false if a capture forbids that.
  bool synchronize();
  std::uint64_t synchronizations() const { return synchronizations_; }
  // Finds or makes the stream's timeline, without touching the stream.
  Timeline& timeline_of(StreamRef stream);

 private:
  Driver& driver_;
  Captures& captures_;
  const int device_;
  std::set<int> devices_;
  std::set<int> peers_;  // A peer joins `devices_` once it has a context.
  std::map<std::tuple<int, StreamHandle, std::thread::id>, std::unique_ptr<Timeline>> timelines_;
  Timeline* last_ = nullptr;
  std::uint64_t synchronizations_ = 0;
};

// A stream that the present call has named, which proves that it exists until the call returns.
class ScopedStream {
 public:
  ScopedStream(Streams& streams, StreamRef stream) : timeline_(streams.timeline_of(stream)) {
    if (!enter(stream)) enter_reused_handle(streams, stream);
  }
  ~ScopedStream() { timeline_.leave(); }
  ScopedStream(const ScopedStream&) = delete;
  ScopedStream& operator=(const ScopedStream&) = delete;

  Timeline& timeline() const { return timeline_; }

 private:
  bool enter(StreamRef stream) { return timeline_.enter(stream.permanent && stream.handle != kPerThreadStream); }
  void enter_reused_handle(Streams& streams, StreamRef stream);

  Timeline& timeline_;
};

}  // namespace mmgp
