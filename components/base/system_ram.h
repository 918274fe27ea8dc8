// How much RAM this process can still have.
#pragma once

#include <string>
#include <vector>

#include "components/base/units.h"

namespace mmgp::os {

struct RamLevel {
  Bytes total = 0;
  Bytes available = 0;

  // What mmgp leaves available.
  Bytes margin() const { return std::max(total / 10, 4 * GiB); }
};

// The machine's level, and that of each container limit over this process. Empty if the system does not say. `root`
// is put before every path.
std::vector<RamLevel> ram_levels(const std::string& root = "");

// The size of an ordinary page of RAM.
Bytes page_size();

// The machine's RAM, or its container's limit. 0 if there is no level.
inline Bytes total_ram(const std::vector<RamLevel>& levels) {
  Bytes least = levels.empty() ? 0 : levels.front().total;
  for (const RamLevel level : levels) least = std::min(least, level.total);
  return least;
}

}  // namespace mmgp::os
