// Enough of the CUDA runtime for PyTorch to create, copy and free tensors. No kernel runs, and copies run late.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <memory>

#include "tests/support/stand_in/machine.h"

using namespace mmgp;
using namespace stand_in;

namespace {

cudaError_t result(Status status) { return static_cast<cudaError_t>(status); }
Address address(const void* pointer) { return Address{reinterpret_cast<std::uintptr_t>(pointer)}; }
StreamHandle handle(cudaStream_t stream) { return StreamHandle{raw(address(stream))}; }
EventHandle handle(cudaEvent_t event) { return EventHandle{raw(address(event))}; }
// Pinned RAM counts too, because copies that involve it keep their stream's order.
bool on_gpu(const void* pointer) {
  return gpu().is_device_address(address(pointer)) || gpu().is_registered(address(pointer));
}

template <class Value, class Given>
cudaError_t answer(Value* out, Given value) {
  *out = static_cast<Value>(value);
  return cudaSuccess;
}

void queue(cudaStream_t stream, const void* pointer, size_t size, std::function<void()> body) {
  gpu().launch(current_device(), handle(stream), Range::of(address(pointer), size), 0, std::move(body));
}

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  machine().started = true;
  return answer(count, visible_devices());
}
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device()); }
cudaError_t cudaSetDevice(int device) {
  machine().contexts |= 1U << device;
  return answer(&current_context, device);
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "Simulated GPU");
  properties->major = 9;
  return answer(&properties->totalGlobalMem, Machine::options().vram);
}
#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
#endif
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, setting("STAND_IN_PEER_ACCESS", 0)); }
cudaError_t cudaDeviceEnablePeerAccess(int owner, unsigned) {
  return result(gpu().enable_peer(owner, current_device()));
}
cudaError_t cudaDeviceSynchronize() { return result(gpu().synchronize(current_device())); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return result(gpu().memory_info(current_device(), free, total));
}
// For PyTorch's own allocator and for pinned tensors: plain RAM, which the simulated GPU knows nothing of.
cudaError_t cudaMalloc(void** pointer, size_t size) {
  machine().contexts |= 1U << current_device();
  return answer(pointer, std::aligned_alloc(512, round_up(size, 512)));
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return cudaMalloc(pointer, size); }
cudaError_t cudaFree(void* pointer) {
  std::free(pointer);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (gpu().is_registered(address(pointer))) return answer(&attributes->type, cudaMemoryTypeHost);
  return answer(&attributes->type, on_gpu(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  if (on_gpu(from)) {
    if (on_gpu(to)) queue(stream, to, size, {});  // It needs access to both.
    queue(stream, from, size, [=] { std::memcpy(to, from, size); });
    if (!on_gpu(to)) gpu().finish_stream(current_device(), handle(stream));
  } else if (on_gpu(to) && gpu().is_registered(address(from))) {
    queue(stream, to, size, [=] { std::memcpy(to, from, size); });
  } else if (on_gpu(to)) {
    const auto staged = std::make_shared<std::string>(static_cast<const char*>(from), size);
    queue(stream, to, size, [=] { std::memcpy(to, staged->data(), size); });
  } else {
    std::memcpy(to, from, size);
  }
  return cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  const std::string bytes(size, static_cast<char>(value));
  return cudaMemcpyAsync(to, bytes.data(), size, cudaMemcpyHostToDevice, stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, reinterpret_cast<cudaStream_t>(gpu().create_stream(current_device())));
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  gpu().destroy_stream(current_device(), handle(stream));
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  gpu().finish_stream(current_device(), handle(stream));
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return result(gpu().wait_event(current_device(), handle(stream), handle(event)));
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  EventHandle created{};
  const Status status = gpu().create_event(current_device(), &created);
  *event = reinterpret_cast<cudaEvent_t>(created);
  return result(status);
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return result(gpu().record_event(current_device(), handle(event), handle(stream)));
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return result(gpu().query_event(current_device(), handle(event))); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return result(gpu().finish_event(current_device(), handle(event)));
}
// Another process cannot run this one's queues, so an event passes before it is shared.
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* shared, cudaEvent_t event) {
  *shared = {};
  return cudaEventSynchronize(event);
}
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t) {
  return cudaEventCreateWithFlags(event, 0);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return result(gpu().destroy_event(current_device(), handle(event))); }
}
