// What the library needs from the operating system.
#pragma once

#include <array>
#include <optional>

#include "components/base/units.h"

namespace mmgp::os {

// NVIDIA's driver library, or null. It is never unloaded.
void* open_cuda_library();
void* open_nvml_library();
void* find_symbol(void* library, const char* name);

unsigned process_id();
unsigned usable_cores();
// On Windows and under WSL. There CUDA's figure of free VRAM does not count other processes.
bool has_wddm();

// Whether addresses that are only reserved count against a limit of the process.
bool rations_addresses();

// A GPU as Windows names it.
struct Adapter {
  std::array<char, 8> luid{};
  unsigned node_mask = 0;
};
// What is left of the VRAM that Windows grants this process. Beyond it, Windows moves memory out to RAM unasked.
std::optional<Bytes> budget_left(const Adapter& adapter);

// Untouched RAM, on huge pages where the system has them. `size` is whole pages. Empty if it fails.
Range map_ram(Bytes size);
void unmap_ram(Range range);

// Starts watching for the two states below. May be repeated.
void watch_process();
// In a forked child the driver is unusable, and a lock may be held by a thread that no longer exists. So it is on
// Windows while a process ends, which stops the other threads before it runs the libraries' destructors.
bool forked();
// While the process exits, the driver may already be torn down.
bool exiting();

}  // namespace mmgp::os
