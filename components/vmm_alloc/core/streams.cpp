#include "components/vmm_alloc/core/streams.h"

#include <set>

#include "components/vmm_alloc/core/errors.h"

namespace mmgp {

Streams::Named::Named(Streams& streams, StreamRef stream) : timeline_(streams.timeline_of(stream)) {
  if (timeline_.enter(stream.permanent && stream.handle != kPerThreadStream)) return;
  // The destroyed stream that had this handle may have left work behind, which nothing else can wait for.
  timeline_.leave();
  if (!streams.synchronize()) throw std::runtime_error("a stream's handle was reused while another was capturing");
  timeline_.adopt_new_stream();
  timeline_.enter(stream.permanent && stream.handle != kPerThreadStream);
}

bool Streams::synchronize() {
  std::set<int> devices{device_};
  for (const auto& [key, timeline] : timelines_) {
    if (timeline->known_to_capture()) return false;
    devices.insert(timeline->stream().device);
  }
  for (const int device : devices) {
    if (captures_.at(static_cast<std::size_t>(device)) > 0) return false;
  }
  for (const int device : devices) check(driver_, driver_.synchronize(device), "wait for the device");
  for (const auto& [key, timeline] : timelines_) timeline->all_passed();
  ++synchronizations_;
  return true;
}

Timeline& Streams::timeline_of(StreamRef stream) {
  const bool per_thread = stream.handle == kPerThreadStream;
  if (last_ && !per_thread && last_->stream().handle == stream.handle && last_->stream().device == stream.device) {
    return *last_;
  }
  const std::tuple key{stream.device, stream.handle, per_thread ? std::this_thread::get_id() : std::thread::id{}};
  auto found = timelines_.find(key);
  if (found == timelines_.end()) {
    found = timelines_
                .emplace(key, std::make_unique<Timeline>(driver_, StreamRef{stream.device, stream.handle},
                                                         captures_.at(static_cast<std::size_t>(stream.device))))
                .first;
  }
  return *(last_ = found->second.get());
}

}  // namespace mmgp
