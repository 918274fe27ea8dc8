#include "components/vmm_alloc/core/streams/streams.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

void ScopedStream::enter_reused_handle(Streams& streams, StreamRef stream) {
  // The destroyed stream that had this handle may have left work behind, which nothing else can wait for.
  timeline_.leave();
  if (!streams.synchronize()) throw std::runtime_error("a stream's handle was reused while another was capturing");
  timeline_.adopt_new_stream();
  enter(stream);
}

const std::set<int>& Streams::devices() {
  if (peers_.empty()) return devices_;
  for (const int device : driver_.started_devices()) devices_.insert(peers_.extract(device));
  return devices_;
}

bool Streams::capture_is_announced() const {
  return std::any_of(devices_.begin(), devices_.end(), [&](int device) { return captures_.on(device) > 0; });
}

bool Streams::may_be_capturing() {
  return capture_is_announced() || std::any_of(timelines_.begin(), timelines_.end(),
                                               [](const auto& each) { return each.second->known_to_capture(); });
}

bool Streams::synchronize() {
  const std::set<int>& all = devices();
  if (may_be_capturing()) return false;
  for (const int device : all) {
    // This device's lock keeps a capture from beginning here, but not on a peer.
    std::optional<Lock> lock;
    if (device != device_) lock.emplace(captures_.announcing);
    if (captures_.on(device) > 0) return false;
    check(driver_, driver_.synchronize(device), "wait for the device");
  }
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
    auto fresh =
        std::make_unique<Timeline>(driver_, StreamRef{stream.device, stream.handle}, captures_.on(stream.device));
    found = timelines_.emplace(key, std::move(fresh)).first;
    devices_.insert(stream.device);
  }
  return *(last_ = found->second.get());
}

}  // namespace mmgp
