// What the library needs from the operating system.
#pragma once

namespace mmgp::os {

// NVIDIA's driver library, or null. It is never unloaded.
void* open_cuda_library();
void* find_symbol(void* library, const char* name);

// Starts watching for the two states below. May be repeated.
void watch_process();
// In a forked child the driver is unusable, and a lock may be held by a thread that no longer exists.
bool forked();
// While the process exits, the driver may already be torn down.
bool exiting();

}  // namespace mmgp::os
