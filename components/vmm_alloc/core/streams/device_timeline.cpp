#include "components/vmm_alloc/core/streams/device_timeline.h"

#include <utility>

namespace mmgp {

DeviceTimeline::~DeviceTimeline() {
  all_passed();
  for (const auto& [device, event] : spare_events_) driver_.destroy_event(device, event);
}

void DeviceTimeline::catch_up() {
  poll(&Driver::query_event);
  if (marks_.empty() && close()) poll(&Driver::query_new_event);
}

bool DeviceTimeline::make_wait(Timeline& waiter, Epoch epoch) {
  if (!has_passed(epoch)) poll(&Driver::query_event);
  if (has_passed(epoch)) return true;
  if (epoch == now_ && !close()) return false;
  const auto mark =
      std::partition_point(marks_.begin(), marks_.end(), [&](const Mark& each) { return each.epoch < epoch; });
  return std::all_of(mark->events.begin(), mark->events.end(),
                     [&](const auto& each) { return waiter.wait_for(each.second); });
}

void DeviceTimeline::all_passed() {
  for (const Mark& mark : std::exchange(marks_, {})) recycle(mark);
  passed_ = now_++;
}

bool DeviceTimeline::close() {
  if (!is_supported_ || captures_.may_be_hidden) return false;
  const std::set<int>& devices = streams_.devices();
  const Lock lock(captures_.announcing);
  if (streams_.may_be_capturing()) return false;
  Mark mark{now_, {}};
  for (const int device : devices) {
    const Status status = record(device, mark);
    if (status == Status::kOk) continue;
    is_supported_ = status != Status::kNotSupported;
    if (status == Status::kIllegalInCapture) captures_.may_be_hidden = true;
    recycle(mark);
    return false;
  }
  marks_.push_back(std::move(mark));
  ++now_;
  return true;
}

Status DeviceTimeline::record(int device, Mark& mark) {
  EventHandle event{};
  if (const auto spare = spare_events_.extract(device)) {
    event = spare.mapped();
  } else if (const Status status = driver_.create_event(device, &event); status != Status::kOk) {
    return status;
  }
  mark.events.emplace_back(device, event);
  return driver_.record_device_event(device, event);
}

void DeviceTimeline::recycle(const Mark& mark) { spare_events_.insert(mark.events.begin(), mark.events.end()); }

void DeviceTimeline::poll(Status (Driver::*query)(int, EventHandle)) {
  const auto passed = [&](const auto& each) { return (driver_.*query)(each.first, each.second) == Status::kOk; };
  while (!marks_.empty() && !streams_.capture_is_announced() &&
         std::all_of(marks_.front().events.begin(), marks_.front().events.end(), passed)) {
    passed_ = marks_.front().epoch;
    recycle(marks_.front());
    marks_.pop_front();
  }
}

}  // namespace mmgp
