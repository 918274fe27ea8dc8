// What the Python loader calls in the backend's library.
#include <string>

#include "components/vmm_alloc/torch/backend.h"

using namespace mmgp::binding;

extern "C" {

// The ABI of vmm_alloc, and the torch release, that this library was built for.
MMGP_API int32_t mmgp_backend_abi() { return MMGP_VMM_ABI; }
MMGP_API int32_t mmgp_backend_torch() { return MMGP_TORCH_RELEASE; }

// Makes `core` PyTorch's CUDA allocator for good. Returns null, or else why nothing was changed.
MMGP_API const char* mmgp_backend_install(mmgp_allocator* core) {
  static std::string reason;
  try {
    parse_settings();
    if (torch_api::get()->initialized()) return "PyTorch's own CUDA allocator has already started";
    auto* backend = new Backend(core, torch_api::get());
    c10::SetAllocator(c10::kCUDA, backend, 255);  // At a lower priority, torch.accelerator keeps the old one.
    torch_api::allocator.store(backend);
    return nullptr;
  } catch (const c10::Error& error) {
    reason = error.what_without_backtrace();
  } catch (const std::exception& error) {
    reason = error.what();
  }
  return reason.c_str();
}
}
