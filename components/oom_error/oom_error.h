/* Throws c10::OutOfMemoryError on behalf of a library that is not linked with c10. */
#pragma once

#define MMGP_OOM_ERROR_VERSION "0.2.0"
#define MMGP_OOM_ERROR_ABI 2

#ifdef _WIN32
#define MMGP_OOM_API __declspec(dllexport)
#else
#define MMGP_OOM_API __attribute__((visibility("default")))
#endif

extern "C" {

MMGP_OOM_API int mmgp_oom_error_abi();
MMGP_OOM_API const char* mmgp_oom_error_version();
/* Returns the torch release that this library was built for, as 100 * major + minor. */
MMGP_OOM_API int mmgp_oom_error_torch();
[[noreturn]] MMGP_OOM_API void mmgp_throw_out_of_memory(const char* text);
}
