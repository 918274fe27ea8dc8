// The part of libcuda's ABI that we call, declared here so that building needs no CUDA toolkit.
#pragma once

#include <cstddef>
#include <cstdint>

#include "components/vmm_alloc/driver/driver.h"

namespace mmgp::cuda {

using Context = void*;

constexpr int kLocationDevice = 1;
constexpr int kLocationNumaNode = 3;
constexpr int kAllocationPinned = 1;
constexpr int kAccessReadWrite = 3;
constexpr int kHandlePosixFile = 1;
constexpr int kAttributePosixFileHandles = 103;
constexpr int kAttributeRdmaWithVirtualMemory = 110;
constexpr int kAttributeNumaNode = 134;
constexpr unsigned kRegisterPortableAndMapped = 3;
constexpr int kCaptureModeRelaxed = 2;
constexpr unsigned kEventDisableTiming = 2;
constexpr unsigned kStreamNonBlocking = 1;
// CUDA returns this for the default stream while a stream that it synchronises with is capturing.
constexpr Status kImplicitCapture{906};
constexpr Status kPeerAlreadyEnabled{704};

struct Location {
  int type = kLocationDevice;
  int id = 0;
};

struct PageProperties {
  int type = kAllocationPinned;
  int handle_types = 0;
  Location location;
  void* win32_metadata = nullptr;
  unsigned char compression = 0;
  unsigned char rdma = 0;
  unsigned short usage = 0;
  unsigned char reserved[4] = {};
};
static_assert(sizeof(PageProperties) == 32);

struct Access {
  Location location;
  int flags = kAccessReadWrite;
};

// X(exported name, parameters...). All exist since CUDA 11.2.
#define MMGP_CUDA_FUNCTIONS(X)                                             \
  X(cuInit, unsigned)                                                      \
  X(cuDriverGetVersion, int*)                                              \
  X(cuGetErrorString, Status, const char**)                                \
  X(cuDeviceGetUuid, std::array<unsigned char, 16>*, int)                  \
  X(cuDeviceGetAttribute, int*, int, int)                                  \
  X(cuDevicePrimaryCtxRetain, Context*, int)                               \
  X(cuDevicePrimaryCtxGetState, int, unsigned*, int*)                      \
  X(cuDeviceGetCount, int*)                                                \
  X(cuCtxGetCurrent, Context*)                                             \
  X(cuCtxSetCurrent, Context)                                              \
  X(cuCtxEnablePeerAccess, Context, unsigned)                              \
  X(cuCtxSynchronize, void)                                                \
  X(cuThreadExchangeStreamCaptureMode, int*)                               \
  X(cuMemGetInfo_v2, Bytes*, Bytes*)                                       \
  X(cuMemGetAllocationGranularity, Bytes*, const PageProperties*, int)     \
  X(cuMemAddressReserve, Address*, Bytes, Bytes, Address, std::uint64_t)   \
  X(cuMemAddressFree, Address, Bytes)                                      \
  X(cuMemCreate, PageHandle*, Bytes, const PageProperties*, std::uint64_t) \
  X(cuMemRelease, PageHandle)                                              \
  X(cuMemMap, Address, Bytes, Bytes, PageHandle, std::uint64_t)            \
  X(cuMemSetAccess, Address, Bytes, const Access*, std::size_t)            \
  X(cuMemUnmap, Address, Bytes)                                            \
  X(cuMemAlloc_v2, Address*, Bytes)                                        \
  X(cuMemFree_v2, Address)                                                 \
  X(cuMemHostRegister_v2, Address, Bytes, unsigned)                        \
  X(cuMemHostGetDevicePointer_v2, Address*, Address, unsigned)             \
  X(cuMemHostUnregister, Address)                                          \
  X(cuMemExportToShareableHandle, int*, PageHandle, int, std::uint64_t)    \
  X(cuMemImportFromShareableHandle, PageHandle*, FileHandle, int)          \
  X(cuIpcGetMemHandle, IpcHandle*, Address)                                \
  X(cuStreamIsCapturing, StreamHandle, int*)                               \
  X(cuStreamGetCtx, StreamHandle, Context*)                                \
  X(cuCtxGetDevice, int*)                                                  \
  X(cuStreamQuery, StreamHandle)                                           \
  X(cuStreamWaitEvent, StreamHandle, EventHandle, unsigned)                \
  X(cuEventCreate, EventHandle*, unsigned)                                 \
  X(cuEventDestroy_v2, EventHandle)                                        \
  X(cuEventRecord, EventHandle, StreamHandle)                              \
  X(cuEventQuery, EventHandle)                                             \
  X(cuEventSynchronize, EventHandle)                                       \
  X(cuEventElapsedTime, float*, EventHandle, EventHandle)                  \
  X(cuStreamCreate, StreamHandle*, unsigned)                               \
  X(cuStreamDestroy_v2, StreamHandle)                                      \
  X(cuMemsetD8Async, Address, unsigned char, Bytes, StreamHandle)          \
  X(cuMemcpyHtoDAsync_v2, Address, Address, Bytes, StreamHandle)           \
  X(cuMemcpyDtoHAsync_v2, Address, Address, Bytes, StreamHandle)           \
  X(cuMemcpyDtoDAsync_v2, Address, Address, Bytes, StreamHandle)           \
  X(cuMemcpyPeerAsync, Address, Context, Address, Context, Bytes, StreamHandle)

struct Api {
#define MMGP_DECLARE(name, ...) Status (*name)(__VA_ARGS__) = nullptr;  // NOLINT(bugprone-macro-parentheses)
  MMGP_CUDA_FUNCTIONS(MMGP_DECLARE)
  MMGP_DECLARE(cuDeviceGetUuid_v2, std::array<unsigned char, 16>*, int)  // This is null before CUDA 11.4.
  MMGP_DECLARE(cuStreamGetId, StreamHandle, std::uint64_t*)              // This is null before CUDA 12.
  MMGP_DECLARE(cuCtxRecordEvent, Context, EventHandle)                   // This is null before CUDA 12.5.
  MMGP_DECLARE(cuDeviceGetLuid, char*, unsigned*,
               int)  // It may be null, or fail, where Windows does not manage the GPU.
#undef MMGP_DECLARE
};

}  // namespace mmgp::cuda
