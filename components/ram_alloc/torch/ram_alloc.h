/* The C ABI of ram_alloc. Any thread may call any function. */
#pragma once

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stdint.h>

#define MMGP_RAM_VERSION "0.3.0"
#define MMGP_RAM_ABI 2

#ifdef _WIN32
#define MMGP_RAM_API __declspec(dllexport)
#else
#define MMGP_RAM_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* See core/allocator.h. */
typedef struct {
  uint64_t enabled;
  uint64_t live, cached, peak, released_bytes, reserved, cache_cap;
  uint64_t allocations, hits, fresh, remaps, trims, releases, fallbacks;
} mmgp_ram_stats;

/* See core/notices.h. */
typedef enum { MMGP_RAM_CAP, MMGP_RAM_PRESSURE, MMGP_RAM_PINNING, MMGP_RAM_DISABLED, MMGP_RAM_FALLBACK } mmgp_ram_cause;
typedef struct {
  uint64_t bytes, count;
  double seconds_ago;
  mmgp_ram_cause cause;
} mmgp_ram_notice;

MMGP_RAM_API int32_t mmgp_ram_abi(void);
MMGP_RAM_API const char* mmgp_ram_version(void);
/* Returns the torch release that this library was built for, as 100 * major + minor. */
MMGP_RAM_API int32_t mmgp_ram_torch(void);

/* Installs ram_alloc as PyTorch's CPU allocator for good, or changes its settings, and enables it. A negative number of
 * bytes selects the default. Returns null, or else the reason for the failure. Calls must not overlap. */
MMGP_RAM_API const char* mmgp_ram_install(uint64_t least, int64_t cap, int64_t pressure);

/* All functions from here on need a successful mmgp_ram_install. */
MMGP_RAM_API void mmgp_ram_set_enabled(int32_t enabled);
/* These two empty the cache and return the bytes released. mmgp_ram_release_for_pinning is meant for
 * mmgp_set_ram_relief, and leaves a notice. */
MMGP_RAM_API uint64_t mmgp_ram_release(void);
MMGP_RAM_API uint64_t mmgp_ram_release_for_pinning(void);
MMGP_RAM_API void mmgp_ram_reset_peak(void);
MMGP_RAM_API void mmgp_ram_get_stats(mmgp_ram_stats* stats);
/* `watcher` hears of each block, with its size (negated for a free) and the bytes of all that are live, before another
 * can have its address. Null unsets it. `context` must outlive the process's tensors. */
typedef void (*mmgp_ram_watcher)(void* context, uint64_t address, int64_t change, uint64_t live);
MMGP_RAM_API void mmgp_ram_set_watcher(mmgp_ram_watcher watcher, void* context);
/* Takes the oldest notice and returns 1, or returns 0 if there is none. */
MMGP_RAM_API int32_t mmgp_ram_take_notice(mmgp_ram_notice* notice);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */
