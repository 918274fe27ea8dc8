// A device's events, which are kept for their next use.
#pragma once

#include <vector>

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp::paging {

class Events {
 public:
  Events(Driver& driver, int device, bool are_timed) : driver_(driver), device_(device), are_timed_(are_timed) {}
  ~Events() {
    for (const EventHandle event : all_) driver_.destroy_event(device_, event);
  }
  Events(const Events&) = delete;
  Events& operator=(const Events&) = delete;

  // Returns an event that nobody else has, or throws DriverError.
  EventHandle take() {
    if (spare_.empty()) {
      EventHandle event{};
      check(driver_, are_timed_ ? driver_.create_timed_event(device_, &event) : driver_.create_event(device_, &event),
            "create an event");
      return all_.emplace_back(event);
    }
    const EventHandle event = spare_.back();
    spare_.pop_back();
    return event;
  }
  // Takes an event and records it, or throws DriverError.
  EventHandle record(StreamHandle stream) {
    const EventHandle event = take();
    const Status status = driver_.record_event(device_, event, stream);
    if (status != Status::kOk) give_back(event);
    check(driver_, status, "record an event");
    return event;
  }
  void give_back(EventHandle event) { spare_.push_back(event); }
  bool has_passed(EventHandle event) const { return driver_.query_event(device_, event) == Status::kOk; }

 private:
  Driver& driver_;
  const int device_;
  const bool are_timed_;
  std::vector<EventHandle> all_;
  std::vector<EventHandle> spare_;
};

}  // namespace mmgp::paging
