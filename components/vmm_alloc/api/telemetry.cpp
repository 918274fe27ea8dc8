#include <cstring>

#include "components/vmm_alloc/api/boundary.h"
#include "components/vmm_alloc/ledger/page_map.h"

using namespace mmgp;
using namespace mmgp::api;

namespace {

static_assert(sizeof(mmgp_python) == sizeof(python::Layout) && sizeof(mmgp_group) == sizeof(Ledger::Group) &&
              sizeof(mmgp_totals) == sizeof(Ledger::Totals));

mmgp_bytes hand_over(std::string bytes) {
#ifdef __MINGW32__
  // MinGW frees a thread's storage before its destructors run.
  static thread_local std::string& kept = *new std::string;
#else
  static thread_local std::string kept;
#endif
  kept = std::move(bytes);
  return {kept.data(), kept.size()};
}

template <class Item>
mmgp_bytes hand_over(const std::vector<Item>& items) {
  return hand_over(std::string(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(Item)));
}

}  // namespace

mmgp_result mmgp_open_ledger(mmgp_ledger** ledger) {
  return guarded([&] { *ledger = new mmgp_ledger; });
}

mmgp_result mmgp_set_ledger(mmgp_allocator* allocator, mmgp_ledger* ledger) {
  return with_core(allocator,
                   [&](Allocator&) { allocator->change_watchers([&](Watchers& all) { all.ledger = ledger; }); });
}

void mmgp_note_in_ledger(void* ledger, uint64_t address, int64_t change, uint64_t total) {
  Ledger& target = *static_cast<mmgp_ledger*>(ledger);
  change > 0 ? target.note_allocation(0, Address{address}, static_cast<Bytes>(change), {total, total})
             : target.note_free(0, Address{address}, static_cast<Bytes>(-change), total);
}

mmgp_result mmgp_set_python(const mmgp_python* python) {
  return guarded([&] {
    // Layouts are never freed, because a thread may still be reading an old one.
    static auto* const all = new std::vector<std::unique_ptr<python::Layout>>;
    python::Layout* layout = python ? all->emplace_back(std::make_unique<python::Layout>()).get() : nullptr;
    if (layout) std::memcpy(static_cast<void*>(layout), python, sizeof *layout);
    Origins::layout = layout;
  });
}

uint64_t mmgp_swap_tag(uint64_t tag) { return std::exchange(Origins::tag, tag); }

uint32_t mmgp_note_deaths(const uint64_t* modules, uint64_t count) { return Origins::note_deaths(modules, count); }

mmgp_result mmgp_set_least(mmgp_ledger* ledger, uint64_t least) {
  return guarded([&] { ledger->set_least(least); });
}

mmgp_result mmgp_begin_phase(mmgp_ledger* ledger) {
  return guarded([&] { ledger->begin_phase(); });
}

mmgp_result mmgp_reset_origin_totals(mmgp_ledger* ledger) {
  return guarded([&] { ledger->reset_totals(); });
}

mmgp_result mmgp_take_peaks(mmgp_ledger* ledger, int32_t device, uint64_t* allocated, uint64_t* reserved) {
  return guarded([&] {
    const Ledger::Peaks peaks = ledger->take_peaks(device);
    *allocated = peaks.allocated;
    *reserved = peaks.reserved;
  });
}

mmgp_result mmgp_list_devices(mmgp_ledger* ledger, mmgp_bytes* devices) {
  return guarded([&] { *devices = hand_over(ledger->devices()); });
}

mmgp_result mmgp_list_groups(mmgp_ledger* ledger, int32_t device, int32_t at_peak, uint64_t least, uint64_t* total,
                             double* seconds_ago, mmgp_bytes* groups) {
  return guarded([&] {
    const Ledger::Moment moment = at_peak ? ledger->at_peak(device, least) : ledger->now(device, least);
    *total = moment.total;
    *seconds_ago = moment.seconds_ago;
    *groups = hand_over(moment.groups);
  });
}

mmgp_result mmgp_list_largest(mmgp_ledger* ledger, int32_t device, uint64_t least, uint64_t most, mmgp_bytes* groups) {
  return guarded([&] { *groups = hand_over(ledger->largest(device, least, most)); });
}

mmgp_result mmgp_list_totals(mmgp_ledger* ledger, mmgp_bytes* totals) {
  return guarded([&] { *totals = hand_over(ledger->totals()); });
}

mmgp_result mmgp_describe_origin(mmgp_ledger* ledger, uint32_t origin, mmgp_bytes* fields) {
  return guarded([&] { *fields = hand_over(ledger->describe(origin)); });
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
