#include "components/vmm_alloc/torch/compat.h"

// c10's inline `getMemoryInfo`, which we override, is still linked in and names this function. With a hidden one of
// our own, the library imports nothing of the CUDA runtime, and so suits every CUDA version of a torch release.
extern "C" cudaError_t cudaMemGetInfo(size_t* /*free*/, size_t* /*total*/) { return cudaErrorNotSupported; }
