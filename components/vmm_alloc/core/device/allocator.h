// The allocator for all devices. Each is set up at its first use, so that the others get no context.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>

#include "components/base/mutex.h"
#include "components/vmm_alloc/core/device/device.h"

namespace mmgp {

enum class Notice { kSpill, kOutOfMemory, kFirstRequest, kPagedOut, kFixed };

class Allocator {
 public:
  // Called with no lock held, by the thread that is short. A positive answer asks for another try.
  using PressureCallback = std::function<std::int64_t(Bytes size, int device)>;

  // Called with no lock held. It is told of new memory for spilled blocks, of each failed request, and ahead of the
  // first request.
  using Listener = std::function<void(Notice notice, int device, Bytes size)>;

  // Called with no lock held. It is asked before an outsized request spills: whether the caller would try a smaller one
  // after a refusal.
  using SpillVeto = std::function<bool()>;

  // Brings each device's inherited memory up to date. It is called with no lock held.
  using Refresher = std::function<void()>;

  Allocator(Driver& driver, const Policy& policy, std::shared_ptr<PinnedBudget> ram = std::make_shared<PinnedBudget>())
      : driver_(driver), policy_(policy), ram_(std::move(ram)) {}

  // Nothing is allocated for 0 bytes, and freeing the address 0 does nothing.
  AllocResult allocate(Bytes size, const StreamRef& stream, AllocOptions options = {});
  // See Device::allocate_at_once.
  std::optional<AllocResult> allocate_at_once(Bytes size, StreamRef stream, AllocOptions options);
  AllocResult free(Address address);
  void record_stream(Address address, StreamRef stream);
  void empty_cache(std::optional<PoolId> only = std::nullopt);
  std::optional<BlockInfo> block_at(Address address) const;
  // From now on, bytes pass between streams only after a shortage has synchronised the device.
  void expect_hidden_captures() { captures_.may_be_hidden = true; }

  // These apply to every device.
  Bytes sleep(PoolId region, bool keep);
  Bytes wake(PoolId region);
  void release_spare_ram();
  // Also waits for devices that only other libraries have used. It returns false if a capture forbids it, or the driver
  // fails.
  bool wait_for_all();
  void set_spill(Spill spill);
  void set_limit(Bytes bytes, double share);
  void set_headroom(Bytes bytes);
  void set_fraction(int index, double fraction);
  double fraction(int index);
  void set_pressure_callback(PressureCallback callback);
  // The framework's own chance to make room, which comes before the application's.
  void set_free_memory_callbacks(PressureCallback callback);
  // mmgp's own ways of making room. They are asked in the order of their addition, before the application's callback.
  // Unlike that, they do not keep blocks from spilling ahead of a shortage. `key` names a hook for its removal.
  void add_reclaim_hook(std::uintptr_t key, PressureCallback hook);
  void remove_reclaim_hook(std::uintptr_t key);
  // The pager is asked last, just before a block would spill in place.
  void set_evictor(PressureCallback evictor);
  // Whether a reclaim hook or the application's callback would be asked in a shortage.
  bool has_callbacks() const { return has_callback_ || has_hooks_; }
  void set_refresher(Refresher refresher);
  void refresh();
  void set_spill_veto(SpillVeto veto);
  void set_listener(Listener listener);
  // While it is told of a failed request, the listener may add sentences to that error's message.
  static void explain_failure(const char* text);
  void set_observer(const Observer& observer);

  Device& device(int index);
  // Returns null if the device has not been used.
  Device* device_if_used(int index) const;
  // Whether a request is to fail rather than spill. This and `tell` need the caller to hold no lock.
  bool should_refuse_spill(Device& target, Bytes size);
  void tell(Notice notice, int index, Bytes size);
  Captures& captures() { return captures_; }
  Driver& driver() const { return driver_; }
  PinnedBudget& ram() const { return *ram_; }
  void validate();

 private:
  void pass_on_limits() MMGP_REQUIRES(mutex_);
  Device& owner_of(Address address) const;
  template <class Attempt>
  auto with_reclaim(Device& target, int index, Attempt attempt);
  bool reclaim(const OutOfMemory& error, int index);
  std::optional<OtherProcessUsage> other_process_usage(const Shortage& shortage);
  [[noreturn]] void give_up(Device& target, const OutOfMemory& error);
  Device& device_for_request(Bytes size, int index);
  template <class Visit>
  void for_each_used(Visit visit) const {
    for (int index = 0; index < devices_end_; ++index) {
      if (Device* used = devices_[index]) visit(*used, index);
    }
  }

  Driver& driver_;
  const Policy policy_;
  const std::shared_ptr<PinnedBudget> ram_;
  std::atomic<Spill> spill_{Spill::kOff};
  std::atomic<bool> has_callback_{false};
  std::atomic<bool> has_hooks_{false};
  std::atomic<bool> has_had_request_{false};
  Captures captures_;
  Mutex mutex_;  // It is taken before any device's lock.
  std::array<std::unique_ptr<Device>, kMaxDevices> owned_ MMGP_GUARDED_BY(mutex_);
  std::array<Limits, kMaxDevices> limits_ MMGP_GUARDED_BY(mutex_);
  PressureCallback pressure_callback_ MMGP_GUARDED_BY(mutex_);
  PressureCallback free_memory_callbacks_ MMGP_GUARDED_BY(mutex_);
  std::vector<std::pair<std::uintptr_t, PressureCallback>> reclaim_hooks_ MMGP_GUARDED_BY(mutex_);
  PressureCallback evictor_ MMGP_GUARDED_BY(mutex_);
  Refresher refresher_ MMGP_GUARDED_BY(mutex_);
  SpillVeto spill_veto_ MMGP_GUARDED_BY(mutex_);
  Listener listener_ MMGP_GUARDED_BY(mutex_);
  Observer observer_ MMGP_GUARDED_BY(mutex_);
  std::pair<int, Bytes> others_asked_at_ MMGP_GUARDED_BY(mutex_){-1, 0};
  std::optional<OtherProcessUsage> others_ MMGP_GUARDED_BY(mutex_);
  // These two can be read without the lock.
  std::array<std::atomic<Device*>, kMaxDevices> devices_{};
  std::atomic<int> devices_end_{0};
};

}  // namespace mmgp
