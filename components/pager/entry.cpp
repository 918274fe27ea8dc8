// What the Python package calls in this library.
#include "components/base/torch/release.h"
#include "components/pager/addresses.h"
#include "components/pager/hidden_operators.h"
#include "components/pager/operator_hook.h"
#include "components/pager/operator_rules.h"
#include "components/pager/tracked_storage.h"

using namespace mmgp::pager;

namespace {

constexpr std::size_t kSmallestPaged = (1 << 20) + 1;  // Smaller blocks share their pages.

}  // namespace

int32_t mmgp_pager_abi() { return MMGP_PAGER_ABI; }

int32_t mmgp_pager_vmm_abi() { return MMGP_VMM_ABI; }

int32_t mmgp_pager_torch() { return MMGP_TORCH_RELEASE; }

const char* mmgp_pager_version() { return MMGP_PAGER_VERSION; }

const char* mmgp_pager_connect(mmgp_allocator* core, const mmgp_interpreter* interpreter,
                               const char* const* own_folders, int32_t on_cpu) {
  if (mmgp_connect_framework(core, &framework(), own_folders) != MMGP_OK) return mmgp_last_error();
  session.core = core;
  session.device_type = on_cpu ? c10::kCPU : c10::kCUDA;
  session.block_deleter = c10::GetAllocator(session.device_type)->raw_deleter();
  session.smallest = kSmallestPaged;
  set_interpreter(*interpreter);
  return nullptr;
}

// The hook stays for as long as any storage is tracked.
const char* mmgp_pager_set_mode(mmgp_paging mode) {
  if (mode == MMGP_PAGING_CHECKING) session.smallest = 1;
  if (mode != MMGP_PAGING_OFF) set_hook(true);
  std::int32_t tracks_any = 0;
  if (mmgp_set_paging(session.core, mode) != MMGP_OK || mmgp_tracks_any(session.core, &tracks_any) != MMGP_OK) {
    return mmgp_last_error();
  }
  if (mode == MMGP_PAGING_OFF && tracks_any == 0) set_hook(false);
  return nullptr;
}

void mmgp_pager_show_operators() { show_operators(); }

void mmgp_pager_vouch(const char* name_space) { vouch_for(name_space); }

void* mmgp_pager_wrap(mmgp_method method, void* original, const char* doc) {
  return wrap_method(method, original, doc);
}

void mmgp_pager_note_new(void* storage) { note_new_storage(*static_cast<c10::StorageImpl*>(storage)); }

void* mmgp_pager_call(void* storage, void* function) {
  return call_as_an_operator(*static_cast<c10::StorageImpl*>(storage), function);
}

void mmgp_pager_fix(void* storage, const char* reason) {
  fix_in_place(*static_cast<c10::StorageImpl*>(storage), reason);
}
