#include "components/pager/session.h"

#include <c10/cuda/CUDAStream.h>

namespace mmgp::pager {
namespace {

// PyTorch never destroys its own streams. Their ids are 0 or odd, and an external stream's id is its even handle.
mmgp_stream stream_of(c10::DeviceIndex device) {
  if (session.device_type != c10::kCUDA) return {0, 0, 1};
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
  if (stream.id() == 0) return {0, device, 1};
  return {reinterpret_cast<std::uintptr_t>(stream.stream()), device, (stream.id() & 1) != 0 ? 1 : 0};
}

c10::DeviceIndex index_of(const void* storage) {
  return std::max<c10::DeviceIndex>(static_cast<const c10::StorageImpl*>(storage)->device().index(), 0);
}

}  // namespace

// Operators may run while a thread's objects are being destroyed. That only leaks another Announcer.
Announcer& Announcer::of_this_thread() {
  static thread_local Announcer* announcer = nullptr;
  if (C10_LIKELY(announcer)) return *announcer;
  struct AtThreadExit {
    ~AtThreadExit() { delete std::exchange(announcer, nullptr); }
  };
  static thread_local const AtThreadExit at_exit;
  return *(announcer = new Announcer);
}

void Announcer::enter(std::uint32_t key, mmgp_operator_kind kind) {
  if (C10_UNLIKELY(must_leave_)) leave();
  if (depth_++ > 0) return;
  calls_ = 0;
  device_ = -1;
  has_announced_stream_ = false;
  has_failed_ = mmgp_begin_operator(session.core, key, kind) != MMGP_OK;
}

void Announcer::leave() {
  must_leave_ = false;
  if (--depth_ > 0) return;
  has_failed_ = false;
  mmgp_end_operator(session.core, device_ >= 0 ? 1 : 0, std::exchange(reason_, nullptr));
}

bool Announcer::add(c10::StorageImpl& storage, std::uint32_t slot, std::uint32_t flags) {
  if (!is_on_gpu(storage)) return false;
  device_ = index_of(&storage);
  if (storage.nbytes() < session.smallest.load(std::memory_order_relaxed)) return false;
  operands_.push_back({&storage, slot, flags});
  return true;
}

// The core may call Python, which may run operators on this thread. So the list is taken out while it does.
void Announcer::send(mmgp_claim claim, const char* reason) {
  if (operands_.empty() && (device_ < 0 || has_announced_stream_)) return;
  has_announced_stream_ = true;
  if (reason_) std::tie(claim, reason) = std::pair(MMGP_CLAIM_FOR_GOOD, reason_);
  std::vector<mmgp_operand> all = std::move(operands_);
  const auto use = [&](mmgp_stream stream, const mmgp_operand* first, std::ptrdiff_t count) {
    const auto result =
        mmgp_use_operands(session.core, stream, first, static_cast<std::uint64_t>(count), claim, reason);
    has_failed_ = has_failed_ || result != MMGP_OK;
  };
  if (all.empty()) {
    if (const mmgp_stream stream = stream_of(device_); stream.handle != 0) use(stream, nullptr, 0);
  }
  for (auto first = all.begin(); first != all.end();) {
    const c10::DeviceIndex device = index_of(first->key);
    const auto is_here = [&](const mmgp_operand& each) { return index_of(each.key) == device; };
    const auto last = std::partition(first, all.end(), is_here);
    use(stream_of(device), &*first, last - first);
    first = last;
  }
  all.clear();
  operands_ = std::move(all);
}

}  // namespace mmgp::pager
