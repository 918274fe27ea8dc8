// Allocates and frees blocks for PyTorch, and tells its profiler, its stream sanitizer and its observers.
#pragma once

#include <vector>

#include "components/vmm_alloc/torch/state.h"

namespace mmgp::binding {

// A process has one Blocks object, because a block's deleter is a plain function.
class Blocks {
 public:
  explicit Blocks(BackendState& state);
  static void delete_block(void* pointer);

  // Allocates on the current stream.
  c10::DataPtr allocate(std::size_t size);
  void* allocate_on(mmgp_stream stream, std::size_t size);
  // Allocates at `address`, in bytes that a block of this stream had before. With no `pool`, the open routes choose
  // one.
  c10::DataPtr allocate_at(std::uint64_t address, std::size_t size, mmgp_stream stream, const mmgp_pool* pool);
  void free(void* pointer);
  void record_stream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream);
  void* base_of(void* pointer, std::size_t* size) const;
  // Gives one of the earlier allocator's blocks our deleter, by which inductor's graph trees know an owned block.
  void adopt(c10::DataPtr& pointer) const;

  // With the cache off, each block is an ordinary allocation that goes back at its free, as memory checkers need.
  void set_caching(bool caching) { caching_ = caching; }
  bool is_caching() const { return caching_; }
  void add_oom_observer(torch_api::OutOfMemoryObserver observer);

 private:
  [[noreturn]] void report_shortage(mmgp_stream stream, std::size_t size);

  BackendState& state_;
  std::atomic<bool> caching_{true};
  Mutex observers_mutex_;
  std::vector<torch_api::OutOfMemoryObserver> observers_ MMGP_GUARDED_BY(observers_mutex_);
};

}  // namespace mmgp::binding
