// The C ABI's functions for the pinned RAM behind a framework's own pinned tensors.
#include "components/vmm_alloc/api/boundary.h"

using namespace mmgp;
using namespace mmgp::api;

mmgp_result mmgp_host_allocate(mmgp_allocator* allocator, int32_t device, uint64_t size, uint64_t* address) {
  return with_core(allocator, [&](Allocator&) { *address = raw(allocator->pinned_cache.allocate(size, device)); });
}

mmgp_result mmgp_host_free(mmgp_allocator* allocator, uint64_t address) {
  if (allocator && allocator->winding_down()) return MMGP_OK;
  return with_core(allocator, [&](Allocator&) { allocator->pinned_cache.free(Address{address}); });
}

mmgp_result mmgp_host_record_stream(mmgp_allocator* allocator, uint64_t inside, mmgp_stream stream, int32_t* found) {
  return with_core(allocator, [&](Allocator&) {
    *found = allocator->pinned_cache.record_stream(Address{inside}, from_c(stream)) ? 1 : 0;
  });
}

mmgp_result mmgp_host_release(mmgp_allocator* allocator, int32_t only_if_short) {
  if (allocator && allocator->winding_down()) return MMGP_OK;
  return with_core(allocator, [&](Allocator&) {
    if (only_if_short) return allocator->pinned_cache.release_if_ram_is_short();
    allocator->pinned_cache.empty();
  });
}

mmgp_result mmgp_host_set_caching(mmgp_allocator* allocator, int32_t is_caching) {
  return with_core(allocator, [&](Allocator&) { allocator->pinned_cache.set_caching(is_caching != 0); });
}

mmgp_result mmgp_host_get_stats(mmgp_allocator* allocator, mmgp_host_stats* stats) {
  return with_core(allocator, [&](Allocator&) {
    allocator->pinned_cache.with_stats([&](const PinnedHeap::Stats& now) {
      *stats = {to_c(now.blocks), to_c(now.bytes), to_c(now.chunks), to_c(now.held)};
    });
  });
}

mmgp_result mmgp_host_reset_stats(mmgp_allocator* allocator, int32_t peaks) {
  return with_core(allocator, [&](Allocator&) {
    allocator->pinned_cache.with_stats([&](PinnedHeap::Stats& now) {
      for (Stat* stat : {&now.blocks, &now.bytes, &now.chunks, &now.held}) {
        *stat =
            peaks ? Stat{stat->current, stat->current, stat->added, stat->removed} : Stat{stat->current, stat->peak};
      }
    });
  });
}
