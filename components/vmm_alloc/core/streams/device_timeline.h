// What is known about the progress of all work on a device and its peers, on whichever stream.
//
// PyTorch's default allocator never passes bytes between streams. So a program may free a tensor that another stream
// still reads, and make the tensor's own stream wait only afterwards. The allocator may never have heard of that other
// stream. Freed bytes therefore go to another stream, and their addresses are unmapped, only after everything that was
// queued at the free. Epochs work as in timeline.h.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "components/vmm_alloc/core/streams/streams.h"

namespace mmgp {

// A driver failure here is never an error: the epoch stays unconfirmed until the device is synchronised.
class DeviceTimeline {
 public:
  DeviceTimeline(Driver& driver, Streams& streams, Captures& captures)
      : driver_(driver), streams_(streams), captures_(captures) {}
  ~DeviceTimeline();
  DeviceTimeline(const DeviceTimeline&) = delete;
  DeviceTimeline& operator=(const DeviceTimeline&) = delete;

  Epoch now() const { return now_; }
  bool has_passed(Epoch epoch) const { return epoch <= passed_; }

  // Learns what has passed, without waiting for work. If the device is busy, it leaves an event for the next time.
  void catch_up();
  // Makes `waiter` wait for `epoch`, on the GPU only. That ties it to unrelated streams and orders no other stream, so
  // it is only for the graph inputs that the program has asked to reuse.
  bool make_wait(Timeline& waiter, Epoch epoch);
  // Notes that the devices have been synchronised.
  void all_passed();

 private:
  using Event = std::pair<int, EventHandle>;  // The device, and its event.
  // The end of an epoch: one event on each device.
  struct Mark {
    Epoch epoch;
    std::vector<Event> events;
  };

  Status record(int device, Mark& mark);
  void recycle(const Mark& mark);
  bool close();
  void poll(Status (Driver::*query)(int, EventHandle));

  Driver& driver_;
  Streams& streams_;
  Captures& captures_;
  Epoch now_ = 1;
  Epoch passed_ = 0;
  std::deque<Mark> marks_;
  std::multimap<int, EventHandle> spare_events_;
  bool is_supported_ = true;
};

}  // namespace mmgp
