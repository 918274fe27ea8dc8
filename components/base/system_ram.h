// How much RAM this process can still have.
#pragma once

#include <string>
#include <vector>

#include "components/base/units.h"

namespace mmgp::os {

struct RamLevel {
  Bytes total = 0;
  Bytes available = 0;

  // Returns how much RAM mmgp leaves available to the rest of the system.
  Bytes margin() const { return std::max(total / 10, 4 * GiB); }
};

// Returns the machine's RAM level, then that of each container limit over this process, or nothing if the system does
// not report them. `root` is put before every path that is read.
std::vector<RamLevel> ram_levels(const std::string& root = "");

// The size of an ordinary page of RAM.
Bytes page_size();

// Returns the machine's RAM or its container's limit, whichever is less, or 0 if `levels` is empty.
inline Bytes total_ram(const std::vector<RamLevel>& levels) {
  Bytes least = levels.empty() ? 0 : levels.front().total;
  for (const RamLevel level : levels) least = std::min(least, level.total);
  return least;
}

}  // namespace mmgp::os
