/* Throws c10::OutOfMemoryError on behalf of a library that is not linked with c10. */
#pragma once

#define MMGP_OOM_ERROR_VERSION "0.1.0"
#define MMGP_OOM_ERROR_ABI 1

extern "C" {

__attribute__((visibility("default"))) int mmgp_oom_error_abi();
__attribute__((visibility("default"))) const char* mmgp_oom_error_version();
[[noreturn]] __attribute__((visibility("default"))) void mmgp_throw_out_of_memory(const char* text);
}
