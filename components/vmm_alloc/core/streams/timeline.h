// What is known about one stream's progress.
//
// Time is cut into epochs. Noting the open epoch costs no driver call. An event closes that epoch when somebody needs
// to know, and the epoch has passed once the event has.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <vector>

#include "components/base/free_runs.h"
#include "components/base/mutex.h"
#include "components/vmm_alloc/driver/driver.h"

namespace mmgp {

struct StreamRef {
  int device = 0;
  StreamHandle handle{};
  // A permanent stream is never destroyed. Any other stream is touched only during a call that names it.
  bool permanent = false;
};

// For each device, the captures that may be under way. Any of its streams may then join one at any moment, and a query
// or an event would wreck it. So no stream is asked, or made to wait.
struct Captures {
  std::atomic<int>& on(int device) { return counts.at(static_cast<std::size_t>(device)); }

  std::array<std::atomic<int>, kMaxDevices> counts{};
  // This is held to announce a capture, to record an event on a whole device, and to wait for a peer. It is taken after
  // a device's lock.
  Mutex announcing;
  // Another library captures streams that the allocator does not know of. An event on a whole device would wreck that.
  std::atomic<bool> may_be_hidden{false};
};

// A driver failure here is never an error: the epoch just stays unconfirmed.
class Timeline {
 public:
  Timeline(Driver& driver, StreamRef stream, const std::atomic<int>& captures)
      : driver_(driver), stream_(stream), captures_(captures) {}
  ~Timeline();
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;

  const StreamRef& stream() const { return stream_; }
  Epoch now() const { return now_; }
  bool has_passed(Epoch epoch) const { return epoch <= passed_; }

  // The present call names this stream, so it is alive until `leave`. It returns false if its handle now stands for
  // another stream than before, in which case `adopt_new_stream` must follow a synchronisation.
  bool enter(bool permanent);
  void leave() { named_ = false; }
  void adopt_new_stream() { identity_ = 0; }
  bool known_to_capture();

  // Makes sure, if it can, that an event follows `epoch`.
  bool close(Epoch epoch);
  // Learns from the events that have passed.
  void poll();
  // Makes this stream wait, on the GPU only, for an event of any device.
  bool wait_for(EventHandle event);
  // Makes this stream wait, on the GPU only, for all that `other` has queued. Unlike `wait_for`, it also works within a
  // capture, if the application has made both streams part of it or has let `other` finish.
  bool join(Timeline& other);
  // Notes that the stream's device has been synchronised.
  void all_passed();

 private:
  struct Mark {
    Epoch epoch;
    EventHandle event;
  };

  // The stream also counts as capturing if the driver fails to answer.
  bool is_capturing();
  bool reachable() { return captures_ == 0 && (stream_.permanent || named_) && !is_capturing(); }
  void drop_oldest_mark();

  Driver& driver_;
  StreamRef stream_;
  const std::atomic<int>& captures_;
  bool named_ = false;
  std::uint64_t identity_ = 0;
  Epoch now_ = 1;
  Epoch passed_ = 0;
  std::deque<Mark> marks_;
  std::vector<EventHandle> spare_events_;
};

}  // namespace mmgp
