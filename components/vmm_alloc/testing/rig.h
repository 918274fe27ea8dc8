// An allocator on a simulated GPU, used as an application would, so that the GPU can judge it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "components/vmm_alloc/core/device/allocator.h"
#include "components/vmm_alloc/sim/gpu.h"

namespace mmgp::testing {

constexpr StreamRef kMain{0, kDefaultStream, true};

struct Tensor {
  Range range;
  StreamRef stream;
  std::uint64_t id = 0;
};

sim::Options gpu_of(Bytes vram);

// A rig's destructor fails the test on any violation, wrong byte or leak.
class Rig {
 public:
  explicit Rig(const sim::Options& options = {});
  ~Rig();
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;

  StreamRef new_stream(int device = 0, bool permanent = true);
  // Allocates, and queues a kernel that writes the tensor.
  Tensor make(Bytes size, StreamRef stream = kMain, AllocOptions options = {});
  // Allocates on `stream`, and writes the tensor on `writer`, which waited for `stream` before the allocation. No other
  // thread may use `stream`.
  Tensor make_for(StreamRef writer, Bytes size, StreamRef stream);
  // Queues a kernel on the tensor's own stream that checks what was written.
  void read(const Tensor& tensor) { read_on(tensor, tensor.stream); }
  // Checks the tensor's contents on another stream, with the wait and the record_stream that this takes.
  void share(const Tensor& tensor, StreamRef other);
  // Reads the tensor once more, and frees it without waiting.
  void drop(const Tensor& tensor);
  // Reads the tensor on a permanent stream that the allocator is not told of, and frees it. The tensor's own stream
  // waits for that read only before it writes its next tensor, which is enough under PyTorch's default allocator.
  void drop_and_wait_later(const Tensor& tensor, StreamRef reader);

  // Runs what may give live tensors other pages, which is otherwise a violation.
  template <class Move>
  auto moving(Move move) {
    const auto result = move();
    gpu.follow_moves();
    return result;
  }

  Allocator& allocator() { return *allocator_; }
  Counters counters(int device = 0) { return allocator_->device(device).call(&Reports::counters); }

  sim::Gpu gpu;

 private:
  Tensor write_on(StreamRef writer, const AllocResult& receipt, StreamRef stream);
  void read_on(const Tensor& tensor, StreamRef stream);
  void make_late_waits(StreamRef stream);

  const sim::Options options_;
  std::unique_ptr<Allocator> allocator_ = std::make_unique<Allocator>(gpu, Policy{});
  std::atomic<std::uint64_t> last_id_{0};
  std::atomic<int> wrong_words_{0};
  std::mutex late_waits_mutex_;
  // These are the readers that each stream must wait for.
  std::map<std::pair<int, StreamHandle>, std::vector<StreamRef>> late_waits_;
};

}  // namespace mmgp::testing
