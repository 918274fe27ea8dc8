#include "components/vmm_alloc/paging/transfer/job_streams.h"

namespace mmgp::paging {

// The analysis cannot follow a lock that is held through a reference.
JobStreams::NoCapture::NoCapture(JobStreams& streams) MMGP_UNCHECKED_LOCKS : announcing_(streams.captures_.announcing) {
  announcing_.lock();
  if (!streams.may_be_capturing()) return;
  announcing_.unlock();
  throw DriverError(Status::kIllegalInCapture, "storages cannot move while a CUDA graph is being captured");
}

JobStreams::NoCapture::~NoCapture() MMGP_UNCHECKED_LOCKS { announcing_.unlock(); }

JobStreams::Standing JobStreams::standing_of(StreamRef stream) {
  if (is_capturing(stream.handle)) return Standing::kCapturing;
  for (Known& each : known_) {
    if (each.handle != stream.handle) continue;
    each.was_used = true;
    return Standing::kKnown;
  }
  return Standing::kNew;
}

void JobStreams::add(StreamHandle stream) { known_.push_back({stream, true}); }

bool JobStreams::may_be_capturing() {
  return captures_.on(device_) > 0 ||
         std::any_of(known_.begin(), known_.end(), [&](const Known& each) { return is_capturing(each.handle); });
}

void JobStreams::forget_idle(const NoCapture&) {
  const auto is_idle = [&](const Known& each) {
    return !each.was_used && driver_.query_stream(device_, each.handle) == Status::kOk;
  };
  known_.erase(std::remove_if(known_.begin() + 1, known_.end(), is_idle), known_.end());
  for (Known& each : known_) each.was_used = false;
}

void JobStreams::precede(StreamHandle waiter, const NoCapture&) {
  for (const Known& each : known_) order(each.handle, waiter);
}

void JobStreams::precede_with_unknown(StreamHandle waiter, const NoCapture&) {
  if (captures_.may_be_hidden || driver_.record_device_event(device_, scratch()) != Status::kOk) {
    return check(driver_, driver_.synchronize(device_), "wait for the device");
  }
  check(driver_, driver_.wait_event(device_, waiter, scratch()), "make a stream wait");
}

void JobStreams::all_wait_for(EventHandle event, const NoCapture&) {
  for (const Known& each : known_) {
    check(driver_, driver_.wait_event(device_, each.handle, event), "make a stream wait");
  }
}

void JobStreams::meet(const NoCapture& no_capture) {
  precede(kDefaultStream, no_capture);
  for (const Known& each : known_) order(kDefaultStream, each.handle);
}

// The default stream cannot capture. Any other counts as capturing if the driver fails to answer.
bool JobStreams::is_capturing(StreamHandle stream) {
  bool capturing = false;
  return stream != kDefaultStream && (driver_.is_capturing(device_, stream, &capturing) != Status::kOk || capturing);
}

void JobStreams::order(StreamHandle first, StreamHandle second) {
  if (first == second) return;
  check(driver_, driver_.record_event(device_, scratch(), first), "record an event");
  check(driver_, driver_.wait_event(device_, second, scratch()), "make a stream wait");
}

EventHandle JobStreams::scratch() {
  if (!scratch_) scratch_ = events_.take();
  return *scratch_;
}

}  // namespace mmgp::paging
