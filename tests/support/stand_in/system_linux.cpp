// What surrounds the driver: WSL's device, and NVML with its quirks.
#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <string_view>

#include "tests/support/stand_in/machine.h"

using namespace mmgp;
using namespace stand_in;

namespace {

constexpr int kNotFound = 6;

}  // namespace

extern "C" {

int access(const char* path, int mode) noexcept {
  if (std::string_view(path) == "/dev/dxg" && setting("STAND_IN_WSL", 0)) return 0;
  return faccessat(AT_FDCWD, path, mode, 0);
}

// These are found only where a test has given this library NVML's name too.
int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlDeviceGetHandleByUUID(const char* name, void** handle) {
  *handle = &machine();
  return std::string_view(name).substr(0, 6) == (setting("STAND_IN_MIG", 0) ? "MIG-01" : "GPU-00") ? 0 : kNotFound;
}
int nvmlDeviceGetMemoryInfo(void*, Bytes* figures) {
  figures[0] = Machine::options().vram;
  figures[2] = gpu().used(0) + 300 * MiB;
  figures[1] = excess(figures[0], figures[2]);
  return 0;
}
// This process, and two that hold 100 and 200 MiB.
int nvmlDeviceGetComputeRunningProcesses_v3(void*, unsigned* count, char* entries) {
  const auto size = static_cast<std::size_t>(setting("STAND_IN_NVML_ENTRY", 24));
  for (*count = 0; *count < 3; ++*count) {
    const std::uint64_t fields[4] = {static_cast<unsigned>(getpid()) + *count, *count * 100 * MiB, ~std::uint64_t{0},
                                     0};
    std::memcpy(entries + *count * size, fields, size);
  }
  return 0;
}
}
