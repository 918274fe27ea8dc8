// The streams of one device on which the job has lately queued work.
//
// The pager does not track which stream has used which storage. A copy waits for all of these streams, and all of them
// wait for a copy whose result is needed. A stream that is new first waits for the others.
#pragma once

#include <optional>

#include "components/vmm_alloc/core/streams/timeline.h"
#include "components/vmm_alloc/paging/transfer/events.h"

namespace mmgp::paging {

class JobStreams {
 public:
  // Keeps a capture from beginning while it lives. Its constructor throws DriverError if one is under way, since an
  // event would wreck it. No device's lock may be taken meanwhile.
  class NoCapture {
   public:
    explicit NoCapture(JobStreams& streams);
    ~NoCapture();
    NoCapture(const NoCapture&) = delete;
    NoCapture& operator=(const NoCapture&) = delete;

   private:
    Mutex& announcing_;
  };
  enum class Standing { kKnown, kNew, kCapturing };

  JobStreams(Driver& driver, int device, Captures& captures)
      : driver_(driver), device_(device), captures_(captures), events_(driver, device, false) {}

  // Says what the stream is to the pager, before work is queued on it. Only a permanent stream can become known.
  Standing standing_of(StreamRef stream);
  void add(StreamHandle stream);
  bool may_be_capturing();
  // Forgets the streams that have been idle since the last call.
  void forget_idle(const NoCapture&);
  template <class Visit>
  void for_each(Visit visit) const {
    for (const Known& each : known_) visit(each.handle);
  }

  // These throw DriverError. The first makes `waiter` wait for what the job has queued on the known streams.
  void precede(StreamHandle waiter, const NoCapture&);
  // Makes `waiter` wait for all work on the device. If the driver cannot do that, the CPU waits.
  void precede_with_unknown(StreamHandle waiter, const NoCapture&);
  void all_wait_for(EventHandle event, const NoCapture&);
  // Makes each known stream wait for all the others.
  void meet(const NoCapture&);

 private:
  struct Known {
    StreamHandle handle;
    bool was_used;
  };

  bool is_capturing(StreamHandle stream);
  void order(StreamHandle first, StreamHandle second);
  EventHandle scratch();

  Driver& driver_;
  const int device_;
  Captures& captures_;
  Events events_;
  std::optional<EventHandle> scratch_;
  std::vector<Known> known_{{kDefaultStream, true}};
};

}  // namespace mmgp::paging
