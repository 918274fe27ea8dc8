// The allocator for all devices. Each is set up at its first use, so that the others get no context.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "components/vmm_alloc/core/device.h"

namespace mmgp {

class Allocator {
 public:
  // Called with no lock held, by the thread that is short. A positive answer asks for another try.
  using PressureCallback = std::function<std::int64_t(Bytes size, int device)>;

  Allocator(Driver& driver, const Policy& policy) : driver_(driver), policy_(policy) {}

  // Nothing is allocated for 0 bytes, and freeing the address 0 does nothing.
  Receipt allocate(Bytes size, StreamRef stream, bool plain = false);
  Receipt free(Address address);
  void record_stream(Address address, StreamRef stream);
  void empty_cache(std::optional<PoolId> only = std::nullopt);
  std::optional<Piece> block_at(Address address) const;

  // For every device.
  void set_limit(Bytes bytes, double share);
  void set_fraction(int index, double fraction);
  double fraction(int index);
  void set_pressure_callback(PressureCallback callback);
  // The framework's own chance to make room, which comes before the application's.
  void set_collector(PressureCallback callback);
  void set_observer(const Observer& observer);

  Device& device(int index);
  // Null if the device has not been used.
  Device* device_if_used(int index) const;
  Driver& driver() const { return driver_; }
  void validate();

 private:
  Device& owner_of(Address address) const;
  bool relieve(Bytes size, int index);

  Driver& driver_;
  const Policy policy_;
  Captures captures_{};
  std::mutex mutex_;  // Guards what follows, and is taken before any device's lock.
  std::array<std::unique_ptr<Device>, kMaxDevices> owned_;
  std::array<Limits, kMaxDevices> limits_;
  PressureCallback pressure_callback_;
  PressureCallback collector_;
  Observer observer_;
  // For reading without the lock.
  std::array<std::atomic<Device*>, kMaxDevices> devices_{};
  std::atomic<int> devices_end_{0};
};

}  // namespace mmgp
