// What the library needs from the operating system.
#pragma once

#include "components/base/units.h"

namespace mmgp::os {

// NVIDIA's driver library, or null. It is never unloaded.
void* open_cuda_library();
void* open_nvml_library();
void* find_symbol(void* library, const char* name);

unsigned process_id();
unsigned usable_cores();
// There CUDA's figure of free VRAM does not count other processes.
bool is_wsl();

Bytes page_size();
// Untouched RAM, on huge pages where the system has them. `size` is whole pages. Empty if it fails.
Range map_ram(Bytes size);
void unmap_ram(Range range);

// Starts watching for the two states below. May be repeated.
void watch_process();
// In a forked child the driver is unusable, and a lock may be held by a thread that no longer exists.
bool forked();
// While the process exits, the driver may already be torn down.
bool exiting();

}  // namespace mmgp::os
