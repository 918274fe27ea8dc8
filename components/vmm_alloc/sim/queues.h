// The simulated GPUs' streams and events. Work runs only when something forces it to.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "components/vmm_alloc/driver/driver.h"

namespace mmgp::sim {

// What one piece of queued work touches, and on whose behalf.
struct Touch {
  std::uint64_t owner = 0;
  Range addresses;
  std::vector<Range> physical;
};

// Order is judged by vector clocks, that is by what the caller has established, never by what happened to run first.
class Queues {
 public:
  // Reuses the handle of a destroyed stream at once, as a real driver may.
  StreamHandle create_stream(int device);
  // A destroyed stream's queued work still runs.
  void destroy_stream(int device, StreamHandle handle);
  std::uint64_t identity(int device, StreamHandle handle) { return index_of(device, handle) + 1; }
  int device_of(StreamHandle handle) const;
  void set_capturing(int device, StreamHandle handle, bool capturing);
  bool is_capturing(int device, StreamHandle handle) { return streams_[index_of(device, handle)].capturing; }

  // Queues work. It is a violation if another owner's work on the same physical bytes is not known to come first.
  void launch(int device, StreamHandle handle, Touch touch, std::function<void()> body);
  bool query_stream(int device, StreamHandle handle);
  void synchronize_stream(int device, StreamHandle handle);
  void synchronize(int device);
  // Runs a little of the work, picked by `choice`. The CPU learns nothing from that.
  void advance(std::uint64_t choice);
  // Whether any work that the CPU has not seen finish uses these addresses.
  bool may_use(Range addresses) const;

  EventHandle create_event(int device);
  void destroy_event(EventHandle event);
  void record(int device, EventHandle event, StreamHandle handle);
  // Records the event on all of the device's streams at once, destroyed ones included.
  void record_all(int device, EventHandle event);
  bool query_event(EventHandle event);
  void synchronize_event(EventHandle event) { finish(event_of(event).clock); }
  void wait(int device, StreamHandle handle, EventHandle event);
  std::size_t events() const { return events_.size(); }

 private:
  // A vector clock holds a count of pieces of work for each stream.
  using Clock = std::map<std::size_t, std::uint64_t>;

  struct Work {
    Clock after;
    std::function<void()> body;
  };
  struct Stream {
    int device = 0;
    bool capturing = false;
    Clock clock;  // The stream's next piece of work will run after all that this clock counts.
    std::uint64_t done = 0;
    std::deque<Work> queue;
  };
  struct Event {
    int device = 0;
    Clock clock;
  };
  struct Unconfirmed {
    std::size_t stream;
    std::uint64_t position;
    Touch touch;
  };

  std::size_t index_of(int device, StreamHandle handle);
  Stream& eager_stream(int device, StreamHandle handle);
  Event& event_of(EventHandle event);
  bool confirm_if_done(const Clock& clock);
  void run(std::size_t stream, std::uint64_t position);
  void finish(const Clock& clock);

  std::vector<Stream> streams_;
  std::map<std::pair<int, StreamHandle>, std::size_t> handles_;
  std::vector<StreamHandle> recycled_;
  std::map<EventHandle, Event> events_;
  std::vector<Unconfirmed> unconfirmed_;
  std::uint64_t next_handle_ = 0x1000;
};

}  // namespace mmgp::sim
