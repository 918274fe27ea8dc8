// The C ABI's functions for the trace and the map of pages.
#include "components/vmm_alloc/api/boundary.h"
#include "components/vmm_alloc/ledger/page_map.h"

using namespace mmgp;
using namespace mmgp::api;

mmgp_bytes mmgp::api::hand_over(std::string bytes) {
#ifdef __MINGW32__
  // MinGW frees a thread's storage before its destructors run.
  static thread_local std::string& kept = *new std::string;
#else
  static thread_local std::string kept;
#endif
  kept = std::move(bytes);
  return {kept.data(), kept.size()};
}

mmgp_result mmgp_set_tracing(mmgp_allocator* allocator, int32_t on) {
  return with_core(allocator, [&](Allocator&) {
    allocator->change_watchers([&](Watchers& all) {
      if (!on || !all.trace) all.trace = on ? std::make_shared<Trace>() : nullptr;
    });
    const auto trace = allocator->watchers().trace;
    const auto sink = [trace](char kind, Address block, auto numbers) { trace->note(kind, block, numbers); };
    allocator->pager.set_recording(trace ? paging::TraceSink(sink) : nullptr);
  });
}

mmgp_result mmgp_take_trace(mmgp_allocator* allocator, mmgp_bytes* lines) {
  return with_core(allocator, [&](Allocator&) {
    const auto trace = allocator->watchers().trace;
    allocator->pager.flush_recording();
    *lines = hand_over(trace ? trace->take() : "");
  });
}

mmgp_result mmgp_map_pages(mmgp_allocator* allocator, int32_t device, uint64_t most_cells, uint64_t* cell_size,
                           mmgp_bytes* cells) {
  return with_core(allocator, [&](Allocator& core) {
    std::vector<PageUse> pages;
    if (Device* used = core.device_if_used(device)) {
      used->with_pools([&](Pools& pools) { pools.for_each([&](const Pool& pool) { pool.list_pages(pages); }); });
    }
    PageMap map = map_pages(pages, most_cells);
    *cell_size = map.cell_size;
    *cells = hand_over(std::move(map.cells));
  });
}
