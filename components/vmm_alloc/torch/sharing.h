// The backend's part in sharing tensors between processes.
#pragma once

#include "components/vmm_alloc/torch/state.h"

namespace mmgp::binding {

torch_api::ShareableHandle share_block(const BackendState& state, void* pointer);
// Opens a handle from another process, of mmgp's form or PyTorch's. The block stays mapped while the result lives.
std::shared_ptr<void> open_shared_block(BackendState& state, std::string handle);

}  // namespace mmgp::binding
