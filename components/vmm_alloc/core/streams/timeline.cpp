#include "components/vmm_alloc/core/streams/timeline.h"

namespace mmgp {
namespace {

constexpr std::uint64_t kUnknownIdentity = ~std::uint64_t{0};

}  // namespace

Timeline::~Timeline() {
  while (!marks_.empty()) drop_oldest_mark();
  for (const EventHandle event : spare_events_) driver_.destroy_event(stream_.device, event);
}

bool Timeline::enter(bool permanent) {
  named_ = true;
  if (stream_.permanent) return true;
  // With no earlier stream at this handle, there is none to tell it from.
  std::uint64_t identity = 0;
  if ((!permanent || identity_ != 0) && !known_to_capture()) {
    const Status status = driver_.stream_identity(stream_.device, stream_.handle, &identity);
    if (status != Status::kNotSupported) {
      // A stream that the driver fails to identify counts as a new one, now and the next time.
      identity = status == Status::kOk ? identity + 1 : kUnknownIdentity;
      if (identity_ != 0 && (identity_ != identity || identity == kUnknownIdentity)) return false;
      identity_ = identity;
    }
  }
  stream_.permanent = permanent;
  return true;
}

bool Timeline::known_to_capture() {
  bool capturing = false;
  return (stream_.permanent || named_) &&
         driver_.is_capturing(stream_.device, stream_.handle, &capturing) == Status::kOk && capturing;
}

bool Timeline::is_capturing() {
  bool capturing = false;
  return driver_.is_capturing(stream_.device, stream_.handle, &capturing) != Status::kOk || capturing;
}

bool Timeline::close(Epoch epoch) {
  if (epoch < now_) return true;
  if (!reachable()) return false;
  if (spare_events_.empty()) {
    EventHandle event{};
    if (driver_.create_event(stream_.device, &event) != Status::kOk) return false;
    spare_events_.push_back(event);
  }
  if (driver_.record_event(stream_.device, spare_events_.back(), stream_.handle) != Status::kOk) return false;
  marks_.push_back({now_++, spare_events_.back()});
  spare_events_.pop_back();
  return true;
}

void Timeline::poll() {
  while (!marks_.empty() && captures_ == 0 &&
         driver_.query_event(stream_.device, marks_.front().event) == Status::kOk) {
    passed_ = marks_.front().epoch;
    drop_oldest_mark();
  }
}

bool Timeline::wait_for(EventHandle event) {
  return reachable() && driver_.wait_event(stream_.device, stream_.handle, event) == Status::kOk;
}

bool Timeline::join(Timeline& other) {
  if (&other == this) return true;
  if (!other.stream_.permanent) return false;
  const auto& [device, handle, permanent] = other.stream_;
  const bool capturing = other.is_capturing();
  if (capturing != is_capturing()) return !capturing && driver_.query_stream(device, handle) == Status::kOk;
  EventHandle event{};
  if (driver_.create_event(device, &event) != Status::kOk) return false;
  const bool joined = driver_.record_event(device, event, handle) == Status::kOk &&
                      driver_.wait_event(stream_.device, stream_.handle, event) == Status::kOk;
  driver_.destroy_event(device, event);
  return joined;
}

void Timeline::all_passed() {
  while (!marks_.empty()) drop_oldest_mark();
  passed_ = now_++;
}

void Timeline::drop_oldest_mark() {
  spare_events_.push_back(marks_.front().event);
  marks_.pop_front();
}

}  // namespace mmgp
