// The streams that one device's allocator has met, other devices' included.
#pragma once

#include <map>
#include <memory>
#include <thread>
#include <tuple>

#include "components/vmm_alloc/core/timeline.h"

namespace mmgp {

class Streams {
 public:
  Streams(Driver& driver, int device, const Captures& captures)
      : driver_(driver), device_(device), captures_(captures) {}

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

  // Waits until all of their work has run. False if a capture forbids that.
  bool synchronize();
  std::uint64_t synchronizations() const { return synchronizations_; }
  // Does not touch the stream.
  Timeline& timeline_of(StreamRef stream);

 private:
  Driver& driver_;
  const int device_;
  const Captures& captures_;
  std::map<std::tuple<int, StreamHandle, std::thread::id>, std::unique_ptr<Timeline>> timelines_;
  Timeline* last_ = nullptr;
  std::uint64_t synchronizations_ = 0;
};

}  // namespace mmgp
