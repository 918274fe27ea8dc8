// Tells the ledger what autograd is doing in the thread that allocates.
#pragma once

#include <cstdint>

#include "components/vmm_alloc/api/ledger.h"

namespace mmgp::binding {

void probe_autograd(std::uint64_t size, mmgp_autograd* state) noexcept;

}  // namespace mmgp::binding
