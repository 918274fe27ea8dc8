// Takes the place of PyTorch's allocator of pinned tensors, which releases from 2.8 on permit.
#pragma once

#include "components/vmm_alloc/api/vmm_alloc.h"

namespace mmgp::binding {

// Says whether new pinned tensors should come from `core`. Returns false if this torch release does not permit that.
// Calls must not overlap.
bool set_host_allocator(mmgp_allocator* core, bool is_enabled);

}  // namespace mmgp::binding
