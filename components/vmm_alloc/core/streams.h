// The streams that one device's allocator has met, other devices' included.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <thread>
#include <tuple>

#include "components/vmm_alloc/core/timeline.h"

namespace mmgp {

class Streams {
 public:
  Streams(Driver& driver, int device, Captures& captures)
      : driver_(driver), captures_(captures), device_(device), devices_{device} {}

  // A stream for the length of a call that names it, and so vouches that it exists.
  class Named {
   public:
    Named(Streams& streams, StreamRef stream);
    ~Named() { timeline_.leave(); }
    Named(const Named&) = delete;
    Named& operator=(const Named&) = delete;

    Timeline& timeline() const { return timeline_; }

   private:
    Timeline& timeline_;
  };

  // A peer's streams can use this device's memory without ever being named to the allocator.
  void add_peer(int peer) { peers_.insert(peer); }
  // The devices whose work may use this device's memory.
  const std::set<int>& devices();
  // Whether PyTorch has announced a capture on one of them. This makes no driver call.
  bool capture_is_announced() const;
  // Also true if a stream is found to be capturing without an announcement.
  bool may_be_capturing();
  // Waits until all work on those devices has run. False if a capture forbids that.
  bool synchronize();
  std::uint64_t synchronizations() const { return synchronizations_; }
  // Does not touch the stream.
  Timeline& timeline_of(StreamRef stream);

 private:
  Driver& driver_;
  Captures& captures_;
  const int device_;
  std::set<int> devices_;
  std::set<int> peers_;  // They join the devices once they have a context.
  std::map<std::tuple<int, StreamHandle, std::thread::id>, std::unique_ptr<Timeline>> timelines_;
  Timeline* last_ = nullptr;
  std::uint64_t synchronizations_ = 0;
};

}  // namespace mmgp
