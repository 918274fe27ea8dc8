// How much RAM this process can still have.
#pragma once

#include <string>
#include <vector>

#include "components/vmm_alloc/driver/units.h"

namespace mmgp::os {

struct RamLevel {
  Bytes total = 0;
  Bytes available = 0;
};

// The machine's level, and that of each container limit over this process. Empty if the system does not say. `root`
// is put before every path.
std::vector<RamLevel> ram_levels(const std::string& root = "");

}  // namespace mmgp::os
