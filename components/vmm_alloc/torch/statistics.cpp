#include "components/vmm_alloc/torch/statistics.h"

namespace mmgp::binding {
namespace {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;

std::int64_t signed_count(std::uint64_t count) { return static_cast<std::int64_t>(count); }

Stat to_torch(const mmgp_stat& from) {
  Stat to;
  to.current = signed_count(from.current);
  to.peak = signed_count(from.peak);
  to.allocated = signed_count(from.added);
  to.freed = signed_count(from.removed);
  return to;
}

StatArray to_torch(const mmgp_split_stat& from) {
  StatArray to;
  to[static_cast<std::size_t>(StatType::AGGREGATE)] = to_torch(from.all);
  to[static_cast<std::size_t>(StatType::SMALL_POOL)] = to_torch(from.in_slabs);
  to[static_cast<std::size_t>(StatType::LARGE_POOL)] = to_torch(from.outside_slabs);
  return to;
}

}  // namespace

c10::CachingDeviceAllocator::DeviceStats to_torch(const mmgp_counters& counters,
                                                  [[maybe_unused]] const std::vector<mmgp_pool_info>& pools) {
  c10::CachingDeviceAllocator::DeviceStats stats;
  stats.allocation = to_torch(counters.blocks);
  stats.allocated_bytes = to_torch(counters.allocated_bytes);
  stats.active = to_torch(counters.active_blocks);
  stats.active_bytes = to_torch(counters.active_bytes);
  stats.requested_bytes = to_torch(counters.requested_bytes);
  stats.segment = to_torch(counters.segments);
  stats.reserved_bytes = to_torch(counters.reserved_bytes);
  stats.inactive_split = to_torch(counters.stranded_runs);
  stats.inactive_split_bytes = to_torch(counters.stranded_bytes);
  stats.num_alloc_retries = signed_count(counters.recoveries);
  stats.num_ooms = signed_count(counters.failures);
  stats.num_sync_all_streams = signed_count(counters.synchronizations);
  stats.num_device_alloc = signed_count(counters.pages_created);
  stats.num_device_free = signed_count(counters.pages_released);
  stats.max_split_size = -1;  // PyTorch's way to say that any block may be split, so that none is oversize.
#if MMGP_TORCH_AT_LEAST(13)
  for (const mmgp_pool_info& pool : pools) {
    const StatArray part = to_torch(mmgp_split_stat{pool.reserved, {}, pool.reserved});
    StatArray& sum = stats.reserved_bytes_by_private_pools[to_torch(pool.id)];
    for (std::size_t kind = 0; kind < sum.size(); ++kind) {
      for (const auto field : {&Stat::current, &Stat::peak, &Stat::allocated, &Stat::freed})
        sum[kind].*field += part[kind].*field;
    }
  }
#endif
  return stats;
}

}  // namespace mmgp::binding
