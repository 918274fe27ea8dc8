// Tells apart the torch releases that the backend builds for.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/headeronly/version.h>

#define MMGP_TORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace mmgp::binding {

namespace torch_api = c10::cuda::CUDACachingAllocator;

// Implements the methods that only some releases have.
class VersionedAllocator : public torch_api::CUDAAllocator {
 public:
#if MMGP_TORCH_AT_LEAST(12)
  // Only PyTorch's `throw_on_cudamalloc_oom` setting rejects requests, so there is never anything to tell.
  void attachOomRejectionObserver(torch_api::OomRejectionObserver /*observer*/) override {}
#endif
};

}  // namespace mmgp::binding
