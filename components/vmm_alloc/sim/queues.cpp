#include "components/vmm_alloc/sim/queues.h"

#include "components/vmm_alloc/sim/violation.h"

namespace mmgp::sim {
namespace {

template <class Clock>
bool covers(const Clock& clock, std::size_t stream, std::uint64_t position) {
  const auto found = clock.find(stream);
  return found != clock.end() && found->second >= position;
}

template <class Clock>
void merge(Clock& clock, const Clock& other) {
  for (const auto& [stream, position] : other) clock[stream] = std::max(clock[stream], position);
}

bool share_bytes(const Touch& first, const Touch& second) {
  for (const Range one : first.physical) {
    for (const Range other : second.physical) {
      if (one.overlaps(other)) return true;
    }
  }
  return false;
}

}  // namespace

StreamHandle Queues::create_stream(int device) {
  StreamHandle handle{next_handle_ += 0x10};
  if (!recycled_.empty()) {
    handle = recycled_.back();
    recycled_.pop_back();
  }
  handles_[{device, handle}] = streams_.size();
  streams_.emplace_back().device = device;
  return handle;
}

void Queues::destroy_stream(int device, StreamHandle handle) {
  require(handles_.erase({device, handle}) == 1, "a stream is destroyed twice");
  recycled_.push_back(handle);
}

int Queues::device_of(StreamHandle handle) const {
  const auto found =
      std::find_if(handles_.begin(), handles_.end(), [&](const auto& each) { return each.first.second == handle; });
  require(found != handles_.end(), "a stream is used after its destruction");
  return found->first.first;
}

void Queues::set_capturing(int device, StreamHandle handle, bool capturing) {
  streams_[index_of(device, handle)].capturing = capturing;
}

void Queues::launch(int device, StreamHandle handle, Touch touch, std::function<void()> body) {
  const std::size_t index = index_of(device, handle);
  Stream& stream = streams_[index];
  if (stream.capturing) return;
  for (const Unconfirmed& earlier : unconfirmed_) {
    require(earlier.touch.owner == touch.owner || covers(stream.clock, earlier.stream, earlier.position) ||
                !share_bytes(earlier.touch, touch),
            "a byte passed to another stream with no event between");
  }
  stream.queue.push_back({stream.clock, std::move(body)});
  unconfirmed_.push_back({index, ++stream.clock[index], std::move(touch)});
}

bool Queues::query_stream(int device, StreamHandle handle) {
  return confirm_if_done(eager_stream(device, handle).clock);
}

void Queues::synchronize_stream(int device, StreamHandle handle) { finish(eager_stream(device, handle).clock); }

void Queues::synchronize(int device) {
  for (const Stream& stream : streams_) {
    require(stream.device != device || !stream.capturing, "a device is synchronised during a capture");
  }
  for (const Stream& stream : streams_) {
    if (stream.device == device) finish(stream.clock);
  }
}

void Queues::advance(std::uint64_t choice) {
  if (streams_.empty()) return;
  const std::size_t index = choice % streams_.size();
  const Stream& stream = streams_[index];
  run(index, stream.done + choice / streams_.size() % (stream.queue.size() + 1));
}

bool Queues::may_use(Range addresses) const {
  return std::any_of(unconfirmed_.begin(), unconfirmed_.end(),
                     [&](const Unconfirmed& work) { return work.touch.addresses.overlaps(addresses); });
}

EventHandle Queues::create_event(int device) {
  const EventHandle event{next_handle_ += 0x10};
  events_[event].device = device;
  return event;
}

void Queues::destroy_event(EventHandle event) { require(events_.erase(event) == 1, "an event is destroyed twice"); }

void Queues::record(int device, EventHandle event, StreamHandle handle) {
  require(event_of(event).device == device, "an event is recorded on another device's stream");
  event_of(event).clock = eager_stream(device, handle).clock;
}

void Queues::record_all(int device, EventHandle event) {
  require(event_of(event).device == device, "an event is recorded on another device");
  Clock all;
  for (const Stream& stream : streams_) {
    if (stream.device != device) continue;
    require(!stream.capturing, "an event is recorded on a device during a capture");
    merge(all, stream.clock);
  }
  event_of(event).clock = all;
}

bool Queues::query_event(EventHandle event) { return confirm_if_done(event_of(event).clock); }

void Queues::wait(int device, StreamHandle handle, EventHandle event) {
  merge(eager_stream(device, handle).clock, event_of(event).clock);
}

std::size_t Queues::index_of(int device, StreamHandle handle) {
  if (handle == kDefaultStream && handles_.emplace(std::pair{device, handle}, streams_.size()).second) {
    streams_.emplace_back().device = device;
  }
  const auto found = handles_.find({device, handle});
  require(found != handles_.end(), "a stream is used after its destruction, or on the wrong device");
  return found->second;
}

Queues::Stream& Queues::eager_stream(int device, StreamHandle handle) {
  Stream& stream = streams_[index_of(device, handle)];
  require(!stream.capturing, "a call is illegal on a stream that is capturing");
  return stream;
}

Queues::Event& Queues::event_of(EventHandle event) {
  const auto found = events_.find(event);
  require(found != events_.end(), "an event is used after its destruction");
  return found->second;
}

bool Queues::confirm_if_done(const Clock& clock) {
  for (const auto& [stream, position] : clock) {
    if (streams_[stream].done < position) return false;
  }
  const auto confirmed = [&](const Unconfirmed& work) { return covers(clock, work.stream, work.position); };
  unconfirmed_.erase(std::remove_if(unconfirmed_.begin(), unconfirmed_.end(), confirmed), unconfirmed_.end());
  return true;
}

void Queues::run(std::size_t stream, std::uint64_t position) {
  while (streams_[stream].done < position) {
    const Work work = std::move(streams_[stream].queue.front());
    for (const auto& [other, ahead] : work.after) run(other, ahead);
    streams_[stream].queue.pop_front();
    ++streams_[stream].done;
    if (work.body) work.body();
  }
}

void Queues::finish(const Clock& clock) {
  for (const auto& [stream, position] : clock) run(stream, position);
  confirm_if_done(clock);
}

}  // namespace mmgp::sim
