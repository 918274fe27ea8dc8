#include "components/vmm_alloc/paging/transfer/bus.h"

namespace mmgp::paging {
namespace {

constexpr std::uint64_t kTidyingsBeforeAStreamIsForgotten = 16;

}  // namespace

Bus::Bus(Driver& driver, int device, Captures& captures, Costs& costs)
    : driver_(driver),
      device_(device),
      costs_(costs),
      events_(driver, device, false),
      stopwatch_(driver, device),
      streams_(driver, device, captures) {}

Bus::~Bus() {
  for (const Lane& each : lanes_) {
    if (each.stream) driver_.close_stream(device_, *each.stream);
  }
}

bool Bus::admit(StreamRef stream) {
  const JobStreams::Standing standing = streams_.standing_of(stream);
  if (standing == JobStreams::Standing::kKnown) return true;
  if (has_unfinished_moves_) {
    try {
      streams_.precede(stream.handle, JobStreams::NoCapture(streams_));
    } catch (const DriverError&) {
      finish_moves();
    }
  }
  const bool can_be_known =
      standing == JobStreams::Standing::kNew && stream.permanent && stream.handle != kPerThreadStream;
  if (can_be_known) streams_.add(stream.handle);
  return can_be_known;
}

Copy Bus::copy(Direction direction, Address in_vram, Address in_ram, Bytes size) {
  Lane& way = lane(direction);
  const JobStreams::NoCapture no_capture(streams_);
  const StreamHandle stream = stream_of(way);
  streams_.precede(stream, no_capture);
  const auto span = costs_.should_time_copy(size) ? stopwatch_.start(stream) : std::nullopt;
  try {
    check(driver_,
          direction == Direction::kOut ? driver_.download(device_, in_ram, in_vram, size, stream)
                                       : driver_.upload(device_, in_vram, in_ram, size, stream),
          "copy a storage");
    way.events.push_back(events_.record(stream));
  } catch (const DriverError&) {
    if (span) stopwatch_.cancel(*span);
    // Nobody could wait for the copy, and the caller is about to free what it writes.
    check(driver_, driver_.synchronize(device_), "wait for the device");
    throw;
  }
  if (span) stopwatch_.stop(*span, [this, size](Stopwatch::Reading time) { costs_.note_copy(size, time.seconds); });
  (direction == Direction::kOut ? totals_.out : totals_.in) += size;
  way.busy_until = std::max(way.busy_until, clock_) + costs_.seconds_to_copy(size);
  return {direction, way.finished + way.events.size(), way.busy_until};
}

void Bus::await(Copy copy, StreamHandle timed) {
  Lane& way = lane(copy.direction);
  clock_ = std::max(clock_, copy.done_at);
  if (copy.serial <= std::max(way.awaited, way.finished)) return;
  const EventHandle event = way.events[copy.serial - way.finished - 1];
  if (events_.has_passed(event)) return note_finished(way, copy.serial);
  ++waits_;
  std::optional<Stopwatch::Span> span;
  try {
    const JobStreams::NoCapture no_capture(streams_);
    span = stopwatch_.start(timed);
    streams_.all_wait_for(event, no_capture);
    if (span) stopwatch_.stop(*span, [this](Stopwatch::Reading time) { totals_.waited += time.seconds; });
    way.awaited = copy.serial;
    has_unfinished_moves_ = true;
  } catch (const DriverError&) {
    if (span) stopwatch_.cancel(*span);
    finish(way, copy.serial);
  }
}

// The job takes it for granted that a new tensor's bytes were last used before its last free. So it may write the
// tensor on a stream that has not waited for anything since.
void Bus::prepare_to_free() {
  streams_.meet(JobStreams::NoCapture(streams_));
  has_unfinished_moves_ = true;
}

void Bus::follow_unknown_streams() {
  const JobStreams::NoCapture no_capture(streams_);
  for (Lane& each : lanes_) streams_.precede_with_unknown(stream_of(each), no_capture);
}

void Bus::finish_moves() {
  if (!has_unfinished_moves_) return;
  for (Lane& each : lanes_) finish(each, each.awaited);
  if (streams_.may_be_capturing()) return;  // What is allocated in a capture lies in pages of its own.
  const JobStreams::NoCapture no_capture(streams_);
  streams_.meet(no_capture);
  const EventHandle event = events_.record(kDefaultStream);
  events_.give_back(event);
  check(driver_, driver_.finish_event(device_, event), "wait for a stream");
  has_unfinished_moves_ = false;
}

void Bus::tidy_up() try {
  const JobStreams::NoCapture no_capture(streams_);
  stopwatch_.collect();
  for (Lane& each : lanes_) {
    while (!each.events.empty() && events_.has_passed(each.events.front())) note_finished(each, each.finished + 1);
  }
  if (++tidyings_ % kTidyingsBeforeAStreamIsForgotten == 0) streams_.forget_idle(no_capture);
} catch (const DriverError&) {
  return;
}

StreamHandle Bus::stream_of(Lane& way) {
  if (!way.stream) {
    StreamHandle stream{};
    check(driver_, driver_.open_stream(device_, &stream), "create a stream");
    way.stream = stream;
  }
  return *way.stream;
}

void Bus::finish(Lane& way, std::uint64_t serial) {
  if (serial <= way.finished) return;
  const EventHandle event = way.events[serial - way.finished - 1];
  if (driver_.finish_event(device_, event) != Status::kOk) {
    check(driver_, driver_.finish_event(device_, event), "wait for a copy");
  }
  note_finished(way, serial);
}

void Bus::note_finished(Lane& way, std::uint64_t serial) {
  for (; way.finished < serial; ++way.finished) {
    events_.give_back(way.events.front());
    way.events.pop_front();
  }
}

}  // namespace mmgp::paging
