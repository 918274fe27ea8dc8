// Sharing tensors between processes, which the backend refuses.
#include "components/vmm_alloc/torch/backend.h"

namespace mmgp::binding {
namespace {

[[noreturn]] void refuse() {
  C10_THROW_ERROR(NotImplementedError,
                  "This version of mmgp does not support sharing CUDA tensors between processes. Run without "
                  "mmgp.install(), or with mmgp.allocator.install(\"expandable\").");
}

}  // namespace

torch_api::ShareableHandle Backend::shareIpcHandle(void*) { refuse(); }

std::shared_ptr<void> Backend::getIpcDevPtr(std::string) { refuse(); }

}  // namespace mmgp::binding
