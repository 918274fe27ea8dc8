// Points PyTorch's storages where the pager says, and notices who takes their addresses.
#pragma once

#include "components/pager/session.h"

namespace mmgp::pager {

// These are the functions that the core calls.
const mmgp_framework& framework();

}  // namespace mmgp::pager
