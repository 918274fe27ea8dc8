// What the Python loader calls in the backend's library.
#include <c10/core/StorageImpl.h>

#include <string>

#include "components/vmm_alloc/torch/autograd_probe.h"
#include "components/vmm_alloc/torch/backend.h"
#include "components/vmm_alloc/torch/host_allocator.h"

using namespace mmgp::binding;

extern "C" {

// The ABI of vmm_alloc, and the torch release, that this library was built for.
MMGP_API int32_t mmgp_backend_abi() { return MMGP_VMM_ABI; }
MMGP_API int32_t mmgp_backend_torch() { return MMGP_TORCH_RELEASE; }

// Makes `core` PyTorch's CUDA allocator for good. With `leaves_pools`, the earlier allocator serves every graph and
// MemPool. No capture may be under way. Returns null, or else why PyTorch keeps its allocator.
MMGP_API const char* mmgp_backend_install(mmgp_allocator* core, int32_t leaves_pools) {
  static std::string reason;
  try {
    parse_settings();
    auto* backend = new Backend(core, torch_api::get());
    if (leaves_pools) backend->earlier_pools().claim_all();
    if (torch_api::get()->initialized()) backend->take_over();
    c10::SetAllocator(c10::kCUDA, backend, 255);  // At a lower priority, torch.accelerator keeps the old one.
    torch_api::allocator.store(backend);
    mmgp_set_autograd_probe(probe_autograd);
    return nullptr;
  } catch (const c10::Error& error) {
    reason = error.what_without_backtrace();
  } catch (const std::exception& error) {
    reason = error.what();
  }
  return reason.c_str();
}

// Says whether PyTorch's new pinned tensors should come from `core`. Returns 0 if this release does not permit that.
MMGP_API int32_t mmgp_backend_set_pinning(mmgp_allocator* core, int32_t is_enabled) {
  return set_host_allocator(core, is_enabled != 0) ? 1 : 0;
}

// Claiming and adopting need a successful install. Claiming names a pool that the earlier allocator cannot list itself.
MMGP_API void mmgp_backend_claim_pool(uint64_t first, uint64_t second) {
  Backend::installed().earlier_pools().claim({first, second});
}

MMGP_API void mmgp_backend_adopt(c10::StorageImpl* storage) {
  Backend::installed().blocks().adopt(storage->_mutable_data_ptr_no_checks());
}
}
