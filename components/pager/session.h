// What the parts of this library share: the core, and each thread's place among PyTorch's nested operators.
#pragma once

#include <c10/core/StorageImpl.h>

#include <atomic>
#include <vector>

#include "components/pager/pager.h"

namespace mmgp::pager {

struct Session {
  mmgp_allocator* core = nullptr;
  c10::DeviceType device_type = c10::kCUDA;
  c10::DeleterFnPtr block_deleter = nullptr;  // The allocator's own.
  std::atomic<std::size_t> smallest{0};       // No smaller storage is tracked.
  std::atomic<bool> is_active{false};
};
inline Session session;

// The pager knows only a thread's outermost operator. What the nested ones use stays in place until that has ended,
// since the outer kernel may have taken the addresses.
class Announcer {
 public:
  static Announcer& of_this_thread();

  void enter(std::uint32_t key, mmgp_operator_kind kind);
  void leave();
  // Leaves the outermost operator at the thread's next `enter`, for a caller that is not told when its call ends.
  void leave_later() { must_leave_ = true; }
  bool is_outermost() const { return depth_ == 1; }
  // Returns the first of some slots that no earlier call within the outermost operator has had.
  std::uint32_t next_slots() { return calls_++ << 16; }

  // Notes an operand, and returns whether it is large enough to be tracked. `send` must follow.
  bool add(c10::StorageImpl& storage, std::uint32_t slot, std::uint32_t flags);
  std::vector<mmgp_operand>& added() { return operands_; }
  void send(mmgp_claim claim, const char* reason = nullptr);
  // All that the outermost operator uses from now on, or has used or made, is fixed in place.
  void fix_all(const char* reason) { reason_ = reason_ ? reason_ : reason; }

  // Whether the pager knows all that this thread is using.
  bool is_complete() const { return !has_failed_; }

 private:
  int depth_ = 0;
  std::uint32_t calls_ = 0;
  bool must_leave_ = false;
  bool has_failed_ = false;
  const char* reason_ = nullptr;
  c10::DeviceIndex device_ = -1;  // The device of the latest operand, or negative if none was on a GPU.
  bool has_announced_stream_ = false;
  std::vector<mmgp_operand> operands_;
};

// Whether this is a storage with bytes on the kind of device that is paged. It may be any storage at all.
inline bool is_on_gpu(c10::StorageImpl& storage) {
  return storage.device_type() == session.device_type && storage._mutable_data_ptr_no_checks().get() != nullptr;
}

}  // namespace mmgp::pager
