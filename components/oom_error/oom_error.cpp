#include "components/oom_error/oom_error.h"

#include <c10/util/Exception.h>

#include <string>

#include "components/base/torch/release.h"

int mmgp_oom_error_abi() { return MMGP_OOM_ERROR_ABI; }

const char* mmgp_oom_error_version() { return MMGP_OOM_ERROR_VERSION; }

int mmgp_oom_error_torch() { return MMGP_TORCH_RELEASE; }

void mmgp_throw_out_of_memory(const char* text) { C10_THROW_ERROR(OutOfMemoryError, std::string(text)); }
