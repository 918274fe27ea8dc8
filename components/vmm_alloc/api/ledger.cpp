// The C ABI's functions for the ledger.
#include "components/vmm_alloc/api/ledger.h"

#include <cstring>

#include "components/vmm_alloc/api/boundary.h"

using namespace mmgp;
using namespace mmgp::api;

static_assert(sizeof(mmgp_python) == sizeof(python::Layout) && sizeof(mmgp_group) == sizeof(Ledger::Group) &&
              sizeof(mmgp_totals) == sizeof(Ledger::Totals) && sizeof(mmgp_autograd) == sizeof(Autograd) &&
              sizeof(mmgp_origin) == sizeof(Origins::Description));
static_assert(MMGP_ROLE_BACKWARD == static_cast<int>(Role::kBackward) && MMGP_WHEN_NOW == static_cast<int>(When::kNow));
static_assert(MMGP_IN_FUNCTION == static_cast<int>(Autograd::Context::kFunction) &&
              MMGP_MAKES_GRADIENT == static_cast<int>(Autograd::Backward::kGradient));

namespace {

std::atomic<mmgp_autograd_probe> framework_probe{nullptr};

void ask_framework(Bytes size, Autograd* state) {
  mmgp_autograd answer{};
  framework_probe.load(std::memory_order_acquire)(size, &answer);
  std::memcpy(state, &answer, sizeof answer);
}

template <class Item>
mmgp_bytes hand_over_all(const std::vector<Item>& items) {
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

void mmgp_set_autograd_probe(mmgp_autograd_probe probe) {
  if (probe) framework_probe = probe;
  Attribution::probe = probe ? ask_framework : nullptr;
}

uint64_t mmgp_swap_tag(uint64_t tag) { return std::exchange(Origins::tag, tag); }

uint32_t mmgp_note_deaths(const uint64_t* modules, uint64_t count) { return Origins::note_deaths(modules, count); }

mmgp_result mmgp_set_least(mmgp_ledger* ledger, uint64_t least) {
  return guarded([&] { ledger->set_least(least); });
}

mmgp_result mmgp_begin_phase(mmgp_ledger* ledger, uint32_t* phase) {
  return guarded([&] { *phase = ledger->begin_phase(); });
}

mmgp_result mmgp_reset_origin_totals(mmgp_ledger* ledger) {
  return guarded([&] { ledger->reset_totals(); });
}

mmgp_result mmgp_claim_allocation(mmgp_ledger* ledger, mmgp_allocator* allocator, const mmgp_ownership* owner) {
  const Ledger::Claim claim{static_cast<Role>(owner->role), static_cast<python::Object>(owner->inner),
                            static_cast<python::Object>(owner->outer)};
  const auto claim_at = [&](Address address) {
    if (address == Address{} || ledger->claim(owner->device, address, claim) || !allocator) return;
    const auto block = allocator->core.block_at(address);
    if (block && block->stream.device == owner->device)
      ledger->claim(owner->device, address, claim, block->range.size());
  };
  return guarded([&] {
    const bool asks_pager = owner->address == 0 && allocator && allocator == paging_allocator;
    asks_pager ? allocator->pager.with_address_of(owner->key, claim_at) : claim_at(Address{owner->address});
  });
}

mmgp_result mmgp_sum_unclaimed(mmgp_ledger* ledger, int32_t device, double seconds, uint64_t* bytes) {
  return guarded([&] { *bytes = ledger->unclaimed(device, seconds); });
}

mmgp_result mmgp_origin_of_caller(mmgp_ledger* ledger, uint64_t size, uint32_t* origin) {
  return guarded([&] { *origin = ledger->origin_of_caller(size); });
}

mmgp_result mmgp_take_activity(mmgp_ledger* ledger, int32_t device, mmgp_activity* activity) {
  return guarded([&] {
    const Ledger::Activity now = ledger->take_activity(device);
    *activity = {now.allocated, now.peak_allocated, now.peak_reserved, now.changes};
  });
}

mmgp_result mmgp_get_moment(mmgp_ledger* ledger, int32_t device, mmgp_when when, uint64_t least, mmgp_moment* moment) {
  return guarded([&] {
    const Ledger::Moment found = ledger->moment(device, static_cast<When>(when), least);
    *moment = {found.total, found.seconds_ago, found.phase, found.most_saved, hand_over_all(found.groups)};
  });
}

mmgp_result mmgp_list_devices(mmgp_ledger* ledger, mmgp_bytes* devices) {
  return guarded([&] { *devices = hand_over_all(ledger->devices()); });
}

mmgp_result mmgp_list_largest(mmgp_ledger* ledger, int32_t device, uint64_t least, uint64_t most, mmgp_bytes* groups) {
  return guarded([&] { *groups = hand_over_all(ledger->largest(device, least, most)); });
}

mmgp_result mmgp_list_totals(mmgp_ledger* ledger, mmgp_bytes* totals) {
  return guarded([&] { *totals = hand_over_all(ledger->totals()); });
}

mmgp_result mmgp_list_origins(mmgp_ledger* ledger, const uint32_t* numbers, uint64_t count, mmgp_bytes* origins) {
  return guarded([&] {
    std::vector<Origins::Description> all(count);
    std::transform(numbers, numbers + count, all.begin(), [&](OriginId each) { return ledger->describe(each); });
    *origins = hand_over_all(all);
  });
}

mmgp_result mmgp_get_class_name(mmgp_ledger* ledger, uint32_t number, mmgp_bytes* name) {
  return guarded([&] { *name = hand_over(ledger->class_name(number)); });
}

mmgp_result mmgp_describe_stack(mmgp_ledger* ledger, uint32_t stack, mmgp_bytes* fields) {
  return guarded([&] { *fields = hand_over(ledger->describe_stack(stack)); });
}
