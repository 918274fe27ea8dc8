#include "components/vmm_alloc/torch/host_allocator.h"

#include "components/vmm_alloc/torch/translate.h"

#if MMGP_TORCH_AT_LEAST(8)
#include <ATen/core/CachingHostAllocator.h>

#include <atomic>

namespace mmgp::binding {
namespace {

mmgp_allocator* host_core = nullptr;

// Returns 0 if the core refuses. The cache needs no device, so CUDA is asked for that only after a miss.
std::uint64_t allocate_pinned(std::size_t size) {
  std::uint64_t address = 0;
  c10::DeviceIndex device = 0;
  if (mmgp_host_allocate(host_core, -1, size, &address) == MMGP_OK && address == 0 &&
      c10::cuda::GetDevice(&device) == cudaSuccess) {
    mmgp_host_allocate(host_core, device, size, &address);
  }
  return address;
}

void delete_pinned(void* pointer) {
  if (mmgp_host_free(host_core, number(pointer)) != MMGP_OK) {
    TORCH_WARN("mmgp kept pinned RAM: ", mmgp_last_error());
  }
}

void add_to(c10::CachingAllocator::Stat& theirs, const mmgp_stat& ours) {
  theirs.current += static_cast<std::int64_t>(ours.current);
  theirs.peak += static_cast<std::int64_t>(ours.peak);
  theirs.allocated += static_cast<std::int64_t>(ours.added);
  theirs.freed += static_cast<std::int64_t>(ours.removed);
}

// PyTorch's own allocator keeps its tensors. It also gets what the core refuses, and every request while a graph's pool
// or its memory history could be concerned.
class HostAllocator final : public at::HostAllocator {
 public:
  void set_enabled(bool is_enabled) { is_enabled_ = is_enabled; }

  at::DataPtr allocate(std::size_t size) override {
    const bool is_wanted = size > 0 && is_enabled_ && routes_ == 0 && !records_history_;
    const std::uint64_t address = is_wanted ? allocate_pinned(size) : 0;
    if (address == 0) return earlier_.allocate(size);
    return {pointer_to(address), pointer_to(address), &delete_pinned, at::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, std::size_t size) const override { default_copy_data(to, from, size); }

  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    std::int32_t is_ours = 0;
    check(mmgp_host_record_stream(host_core, number(pointer), describe(c10::cuda::CUDAStream(stream)), &is_ours));
    return is_ours != 0 || earlier_.record_event(pointer, context, stream);
  }

  void empty_cache() override {
    check(mmgp_host_release(host_core, 0));
    earlier_.empty_cache();
  }

  at::HostStats get_stats() override {
    at::HostStats stats = earlier_.get_stats();
    mmgp_host_stats ours;
    check(mmgp_host_get_stats(host_core, &ours));
#if MMGP_TORCH_AT_LEAST(10)
    add_to(stats.active_requests, ours.blocks);
    add_to(stats.active_bytes, ours.bytes);
    add_to(stats.allocations, ours.chunks);
    add_to(stats.allocated_bytes, ours.held);
#else
    add_to(stats.allocation, ours.blocks);
    add_to(stats.allocated_bytes, ours.bytes);
    add_to(stats.segment, ours.chunks);
    add_to(stats.reserved_bytes, ours.held);
#endif
    stats.num_host_alloc += static_cast<std::int64_t>(ours.chunks.added);
    stats.num_host_free += static_cast<std::int64_t>(ours.chunks.removed);
    return stats;
  }

  void reset_accumulated_stats() override {
    check(mmgp_host_reset_stats(host_core, 0));
    earlier_.reset_accumulated_stats();
  }

  void reset_peak_stats() override {
    check(mmgp_host_reset_stats(host_core, 1));
    earlier_.reset_peak_stats();
  }

#if MMGP_TORCH_AT_LEAST(11)
  void begin_allocate_to_pool(PoolId pool, std::function<bool(c10::Stream)> filter) override {
    earlier_.begin_allocate_to_pool(pool, std::move(filter));
    ++routes_;
  }

  void end_allocate_to_pool(PoolId pool) override {
    earlier_.end_allocate_to_pool(pool);
    --routes_;
  }

  void release_pool(PoolId pool) override { earlier_.release_pool(pool); }
#endif

#if MMGP_TORCH_AT_LEAST(14)
  void record_history(bool enabled, torch_api::CreateContextFn recorder, std::size_t most_entries,
                      torch_api::RecordContext when, bool clear) override {
    earlier_.record_history(enabled, recorder, most_entries, when, clear);
    records_history_ = earlier_.is_history_enabled();
  }

  bool is_history_enabled() const override { return earlier_.is_history_enabled(); }
  std::vector<at::HostSegmentInfo> get_segments() override { return earlier_.get_segments(); }
  std::vector<torch_api::TraceEntry> get_traces() override { return earlier_.get_traces(); }
  void record_external_register(void* pointer, std::size_t size) override {
    earlier_.record_external_register(pointer, size);
  }
  void record_external_unregister(void* pointer) override { earlier_.record_external_unregister(pointer); }
#endif

#if MMGP_TORCH_AT_LEAST(16)
  void begin_allocate_current_thread_to_pool(PoolId pool) override {
    earlier_.begin_allocate_current_thread_to_pool(pool);
    ++routes_;
  }

  void end_allocate_current_thread_to_pool(PoolId pool) override {
    earlier_.end_allocate_current_thread_to_pool(pool);
    --routes_;
  }

  void create_pool(PoolId pool) override { earlier_.create_pool(pool); }
  int get_pool_use_count(PoolId pool) override { return earlier_.get_pool_use_count(pool); }
  bool retain_pool(PoolId pool) override { return earlier_.retain_pool(pool); }
  bool is_host_mem_pool(PoolId pool) override { return earlier_.is_host_mem_pool(pool); }
#endif

 private:
  at::HostAllocator& earlier_ = *at::getHostAllocator(at::kCUDA);
  std::atomic<bool> is_enabled_{false};
  std::atomic<bool> records_history_{false};
  std::atomic<int> routes_{0};
};

}  // namespace

bool set_host_allocator(mmgp_allocator* core, bool is_enabled) {
  static HostAllocator* installed = nullptr;
  if (!installed && is_enabled) {
    if (!at::getHostAllocator(at::kCUDA)) return false;
    host_core = core;
    installed = new HostAllocator;
    at::setHostAllocator(at::kCUDA, installed, 255);
  }
  if (!installed) return true;
  installed->set_enabled(is_enabled);
  mmgp_host_set_caching(core, is_enabled ? 1 : 0);  // If emptying fails, the RAM just stays cached.
  return true;
}

}  // namespace mmgp::binding
#else
bool mmgp::binding::set_host_allocator(mmgp_allocator* /*core*/, bool /*is_enabled*/) { return false; }
#endif
