// The release of the torch whose headers are in use.
#pragma once

#if __has_include(<torch/headeronly/version.h>)
#include <torch/headeronly/version.h>
#else
#include <torch/csrc/api/include/torch/version.h>
#endif

#define MMGP_TORCH_RELEASE (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR)
#define MMGP_TORCH_AT_LEAST(minor) (MMGP_TORCH_RELEASE >= 200 + (minor))
