#pragma once

#include <string>

#include "components/vmm_alloc/core/counters.h"
#include "components/vmm_alloc/core/room.h"

namespace mmgp {

// Starts as PyTorch's own message does, because accelerate and Lightning match on that.
std::string shortage_text(Bytes size, const Resources& resources, const Room& room, const Counters& counters);

}  // namespace mmgp
