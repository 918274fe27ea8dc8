// The C ABI's functions for the pager.
#include "components/vmm_alloc/api/paging.h"

#include <cstring>

#include "components/vmm_alloc/api/boundary.h"
#include "components/vmm_alloc/paging/replay/replay.h"

using namespace mmgp;
using namespace mmgp::api;

static_assert(MMGP_PAGING_CHECKING == static_cast<int>(paging::Mode::kChecking));
static_assert(MMGP_TAKES_ADDRESS == static_cast<int>(paging::OperatorKind::kTakesAddress));
static_assert(MMGP_CLAIM_FOR_GOOD == static_cast<int>(paging::Claim::kForGood));
static_assert(MMGP_OPERAND_RESULT == paging::Operand::kResult && MMGP_NOTICE_FIXED == static_cast<int>(Notice::kFixed));
static_assert(sizeof(mmgp_framework) == sizeof(paging::Framework) && sizeof(mmgp_operand) == sizeof(paging::Operand) &&
              sizeof(mmgp_record) == sizeof(paging::Record) && sizeof(mmgp_estimate) == sizeof(paging::Estimate));

namespace mmgp::api {

paging::Caller& new_caller(mmgp_allocator* allocator) {
  // The pointers are in `this_thread`, which has no destructor. A thread that allocates after this one has run only
  // leaks a Caller.
  struct AtThreadExit {
    ~AtThreadExit() {
      const std::unique_ptr<paging::Caller> caller(std::exchange(this_thread.caller, nullptr));
      mmgp_allocator* owner = paging_allocator;
      if (caller && owner && !owner->winding_down()) guarded([&] { owner->pager.retire(*caller); });
    }
  };
  static thread_local const AtThreadExit at_exit;
  if (allocator != paging_allocator) throw std::invalid_argument("this allocator has no framework");
  return *(this_thread.caller = new paging::Caller);
}

}  // namespace mmgp::api

mmgp_result mmgp_connect_framework(mmgp_allocator* allocator, const mmgp_framework* framework,
                                   const char* const* own_folders) {
  return with_core(allocator, [&](Allocator&) {
    mmgp_allocator* before = nullptr;
    if (!paging_allocator.compare_exchange_strong(before, allocator)) {
      throw std::invalid_argument("a process can connect only one framework");
    }
    paging::Framework functions{};
    std::memcpy(static_cast<void*>(&functions), framework, sizeof functions);
    std::vector<std::string> folders;
    for (const char* const* each = own_folders; *each; ++each) folders.emplace_back(*each);
    allocator->pager.connect(functions, [folders] { return Origins::line_of_caller(folders); });
  });
}

mmgp_result mmgp_set_paging(mmgp_allocator* allocator, mmgp_paging paging) {
  return with_core(allocator, [&](Allocator&) {
    if (paging < MMGP_PAGING_OFF || paging > MMGP_PAGING_CHECKING) throw std::invalid_argument("there is no such mode");
    allocator->pager.set_mode(static_cast<paging::Mode>(paging));
  });
}

mmgp_result mmgp_tracks_any(mmgp_allocator* allocator, int32_t* answer) {
  return with_core(allocator, [&](Allocator&) { *answer = allocator->pager.tracks_any() ? 1 : 0; });
}

mmgp_result mmgp_begin_operator(mmgp_allocator* allocator, uint32_t key, mmgp_operator_kind kind) {
  return with_core(allocator, [&](Allocator&) {
    allocator->pager.begin(this_caller(allocator), {key, static_cast<paging::OperatorKind>(kind)});
  });
}

mmgp_result mmgp_use_operands(mmgp_allocator* allocator, mmgp_stream stream, const mmgp_operand* operands,
                              uint64_t count, mmgp_claim claim, const char* reason) {
  return with_core(allocator, [&](Allocator&) {
    paging::Caller& caller = this_caller(allocator);
    if (!caller.is_in_operator) throw std::invalid_argument("operands are announced outside an operator");
    allocator->pager.use(caller, {from_c(stream), reinterpret_cast<const paging::Operand*>(operands), count,
                                  static_cast<paging::Claim>(claim), reason ? reason : ""});
  });
}

mmgp_result mmgp_end_operator(mmgp_allocator* allocator, int32_t was_on_gpu, const char* reason) {
  return with_core(allocator,
                   [&](Allocator&) { allocator->pager.end(this_caller(allocator), was_on_gpu != 0, reason); });
}

mmgp_result mmgp_could_move(mmgp_allocator* allocator, void* key, int32_t* answer) {
  return with_core(allocator,
                   [&](Allocator&) { *answer = allocator->pager.could_move(this_caller(allocator), key) ? 1 : 0; });
}

mmgp_result mmgp_bury(mmgp_allocator* allocator, uint64_t address, uint64_t* block) {
  *block = 0;
  if (allocator && allocator->winding_down()) return MMGP_OK;
  return with_core(allocator, [&](Allocator&) { *block = raw(allocator->pager.bury(Address{address})); });
}

mmgp_result mmgp_get_paging_stats(mmgp_allocator* allocator, int32_t device, mmgp_paging_stats* stats) {
  return with_core(allocator, [&](Allocator&) {
    const paging::Pager::Stats now = allocator->pager.stats(device);
    *stats = {to_c(now.paged_out), now.twins, now.moved.out, now.moved.in, now.moved.waited, now.fixed};
  });
}

mmgp_result mmgp_list_sites(mmgp_allocator* allocator,
                            void (*visit)(int32_t, const char*, const char*, uint64_t, uint64_t)) {
  return with_core(allocator, [&](Allocator&) {
    for (const paging::Site& site : allocator->pager.sites()) {
      visit(site.device, site.reason.c_str(), site.line.c_str(), site.storages, site.bytes);
    }
  });
}

mmgp_result mmgp_estimate_paging(const mmgp_record* records, uint64_t count, uint64_t vram, double bus_rate,
                                 int32_t runs, mmgp_estimate* estimate) {
  return guarded([&] {
    const paging::Estimate result =
        paging::estimate(reinterpret_cast<const paging::Record*>(records), count, vram, bus_rate, runs);
    std::memcpy(estimate, &result, sizeof result);
  });
}
