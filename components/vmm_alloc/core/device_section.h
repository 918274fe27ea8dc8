#pragma once

#include "components/vmm_alloc/core/device.h"

namespace mmgp {

// The device's lock, for calls that may have to call a user's allocator.
class Device::Section {
 public:
  explicit Section(Device& device) : device_(device), lock_(device.mutex_) {}
  ~Section() { return_segments(); }
  Section(const Section&) = delete;
  Section& operator=(const Section&) = delete;

  void call_user(const std::function<void()>& call) {
    lock_.unlock();
    const std::unique_ptr<Section, void (*)(Section*)> relock(this, [](Section* self) { self->lock_.lock(); });
    device_.resources_.driver().run_relaxed(call);
  }

  void return_segments() {
    if (device_.returns_.empty()) return;
    const auto returns = std::exchange(device_.returns_, {});
    call_user([&] {
      for (const auto& [source, address] : returns) source->free(address);
    });
  }

 private:
  Device& device_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace mmgp
