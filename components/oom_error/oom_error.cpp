#include "components/oom_error/oom_error.h"

#include <c10/util/Exception.h>

#include <string>

int mmgp_oom_error_abi() { return MMGP_OOM_ERROR_ABI; }

const char* mmgp_oom_error_version() { return MMGP_OOM_ERROR_VERSION; }

void mmgp_throw_out_of_memory(const char* text) { C10_THROW_ERROR(OutOfMemoryError, std::string(text)); }
