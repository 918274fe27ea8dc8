// What the library needs from the operating system.
#pragma once

#include <array>
#include <chrono>
#include <optional>

#include "components/base/units.h"

namespace mmgp::os {

// Loads NVIDIA's driver library, or returns null. The library is never unloaded.
void* open_cuda_library();
void* open_nvml_library();
void* find_symbol(void* library, const char* name);

// A steady clock that takes a few nanoseconds to read, and may tick only every few milliseconds.
std::chrono::steady_clock::time_point coarse_now();

unsigned process_id();
unsigned usable_cores();
// Returns true on Windows and under WSL, where CUDA's figure of free VRAM does not count other processes.
bool has_wddm();

// Whether addresses that are only reserved count against a limit of the process.
bool rations_addresses();

// A GPU as Windows names it.
struct Adapter {
  std::array<char, 8> luid{};
  unsigned node_mask = 0;
};
// Returns what is left of the VRAM that Windows grants this process. Beyond that, Windows moves memory out to RAM.
std::optional<Bytes> budget_left(const Adapter& adapter);

// What a forked child has of a range of RAM. Shared RAM seldom gets huge pages.
enum class InChild { kAbsent, kShared };

// Maps untouched RAM, on huge pages where the system has them. `size` must be whole pages. Returns an empty range on
// failure.
Range map_ram(Bytes size, InChild child);
void unmap_ram(Range range);

// Starts tracking what `forked` and `exiting` report. It may be called more than once.
void watch_process();
// Says whether this is a forked child, where the driver is unusable and a lock may be held by a thread that no longer
// exists. It is also true on Windows while the process ends, since the other threads are stopped before the libraries'
// destructors run.
bool forked();
// Says whether the process is exiting, in which case the driver may already be torn down.
bool exiting();

}  // namespace mmgp::os
