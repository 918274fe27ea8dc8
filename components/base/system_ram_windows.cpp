#include <windows.h>

#include "components/base/system_ram.h"

namespace mmgp::os {

std::vector<RamLevel> ram_levels(const std::string& /*root*/) {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  if (!GlobalMemoryStatusEx(&status)) return {};
  // Windows does not overcommit, so what can still be committed is a limit too.
  return {{status.ullTotalPhys, std::min<Bytes>(status.ullAvailPhys, status.ullAvailPageFile)}};
}

Bytes page_size() {
  SYSTEM_INFO info{};
  GetSystemInfo(&info);
  return info.dwPageSize;
}

}  // namespace mmgp::os
