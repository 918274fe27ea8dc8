// libcuda's functions, as far as mmgp and PyTorch's start-up call them.
#include <cstdio>
#include <cstring>

#include "components/vmm_alloc/driver/cuda_api.h"
#include "tests/support/stand_in/machine.h"

using namespace mmgp;
using namespace mmgp::cuda;
using namespace stand_in;

namespace {

constexpr int kAttributeVirtualMemory = 102;
constexpr Status kNoDevice{100};

Context context_of(int device) { return device < 0 ? nullptr : reinterpret_cast<Context>(std::intptr_t{device} + 1); }
int device_of(Context context) { return static_cast<int>(reinterpret_cast<std::intptr_t>(context)) - 1; }

template <class Value, class Given>
Status give(Value* out, Given value) {
  *out = static_cast<Value>(value);
  return Status::kOk;
}

}  // namespace

// Calls that need a context pass `current_context`, and so fail without one.
extern "C" {

Status cuInit(unsigned) {
  machine().started = true;
  return Machine::options().devices == 0 ? kNoDevice : static_cast<Status>(setting("STAND_IN_START_STATUS", 0));
}
Status cuDriverGetVersion(int* version) { return give(version, setting("STAND_IN_VERSION", 13000)); }
Status cuGetErrorString(Status, const char** text) { return give(text, "simulated"); }
Status cuDeviceGetCount(int* count) {
  return machine().started ? give(count, visible_devices()) : Status::kNotInitialized;
}
Status cuDeviceGetName(char* name, int size, int) {
  std::snprintf(name, static_cast<std::size_t>(size), "Simulated GPU");
  return Status::kOk;
}
Status cuDeviceGetUuid(std::array<unsigned char, 16>* uuid, int) { return give(uuid, std::array<unsigned char, 16>{}); }
// With STAND_IN_MIG, only this version names the instance.
Status cuDeviceGetUuid_v2(std::array<unsigned char, 16>* uuid, int) {
  return give(uuid, std::array<unsigned char, 16>{static_cast<unsigned char>(setting("STAND_IN_MIG", 0))});
}
Status cuDeviceCanAccessPeer(int* can, int, int) { return give(can, setting("STAND_IN_PEER_ACCESS", 0)); }
Status cuDeviceGetLuid(char* luid, unsigned* node_mask, int device) {
  const std::int64_t number = kFirstLuid + device;
  std::memcpy(luid, &number, sizeof number);
  return give(node_mask, 1);
}
Status cuDeviceGetAttribute(int* value, int attribute, int) {
  if (attribute == kAttributeNumaNode) return give(value, -1);
  return give(value, attribute == kAttributeVirtualMemory ? setting("STAND_IN_VIRTUAL_MEMORY", 1) : 1);
}

Status cuDevicePrimaryCtxRetain(Context* context, int device) {
  machine().contexts |= 1U << device;
  return give(context, context_of(device));
}
Status cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  return give(active, machine().contexts >> device & 1);
}
Status cuCtxGetCurrent(Context* context) { return give(context, context_of(current_context)); }
Status cuCtxSetCurrent(Context context) { return give(&current_context, device_of(context)); }
Status cuCtxEnablePeerAccess(Context owner, unsigned) {
  if (!setting("STAND_IN_PEER_ACCESS", 0)) return Status::kNotSupported;
  return gpu().enable_peer(device_of(owner), current_context);
}
Status cuCtxSynchronize() { return gpu().synchronize(current_context); }
Status cuThreadExchangeStreamCaptureMode(int*) { return Status::kOk; }

Status cuMemGetInfo_v2(Bytes* free, Bytes* total) { return gpu().memory_info(current_context, free, total); }
Status cuMemGetAllocationGranularity(Bytes* unit, const PageProperties* properties, int) {
  return gpu().granularity(properties->location.id, unit);
}
Status cuMemAddressReserve(Address* begin, Bytes size, Bytes, Address, std::uint64_t) {
  return gpu().reserve_addresses(current_context, size, begin);
}
Status cuMemAddressFree(Address begin, Bytes size) {
  return gpu().free_addresses(current_context, Range::of(begin, size));
}
Status cuMemCreate(PageHandle* page, Bytes size, const PageProperties* properties, std::uint64_t) {
  if (properties->rdma && setting("STAND_IN_RDMA_FAILS", 0)) return Status::kUnknown;
  if (properties->location.type == kLocationNumaNode) return gpu().create_ram_page(current_context, size, page);
  const Status status = gpu().create_page(properties->location.id, size, page);
  return status == Status::kOutOfMemory && setting("STAND_IN_WSL", 0) ? Status::kNotReady : status;
}
Status cuMemRelease(PageHandle page) { return gpu().release_page(current_context, page); }
Status cuMemMap(Address begin, Bytes size, Bytes, PageHandle page, std::uint64_t) {
  return gpu().map(current_context, Range::of(begin, size), page);
}
Status cuMemSetAccess(Address begin, Bytes size, const Access* access, std::size_t) {
  return gpu().grant_access(current_context, Range::of(begin, size), access->location.id);
}
Status cuMemUnmap(Address begin, Bytes size) { return gpu().unmap(current_context, Range::of(begin, size)); }
Status cuMemAlloc_v2(Address* begin, Bytes size) {
  const Status status = gpu().allocate_plain(current_context, size, begin);
  const Address cache = status == Status::kOutOfMemory ? machine().neighbour.exchange({}) : Address{};
  if (cache == Address{}) return status;
  gpu().free_plain(0, cache);
  return gpu().allocate_plain(current_context, size, begin);
}
Status cuMemFree_v2(Address begin) { return gpu().free_plain(current_context, begin); }
Status cuMemHostRegister_v2(Address begin, Bytes size, unsigned) {
  return gpu().register_ram(current_context, Range::of(begin, size), &begin);
}
Status cuMemHostGetDevicePointer_v2(Address* on_device, Address on_host, unsigned) { return give(on_device, on_host); }
Status cuMemHostUnregister(Address begin) { return gpu().unregister_ram(current_context, begin); }
Status cuMemExportToShareableHandle(int* number, PageHandle page, int, std::uint64_t) {
  FileHandle file = kNoFile;
  const Status status = gpu().export_page(current_context, page, &file);
  *number = static_cast<int>(file);
  return status;
}
Status cuMemImportFromShareableHandle(PageHandle* page, FileHandle file, int) {
  return gpu().import_page(current_context, file, page);
}
Status cuIpcGetMemHandle(IpcHandle* handle, Address begin) {
  return gpu().export_plain(current_context, begin, handle);
}
Status cuMemcpyDtoDAsync_v2(Address to, Address from, Bytes size, StreamHandle stream) {
  return gpu().copy(current_context, to, current_context, from, size, stream);
}
Status cuMemcpyPeerAsync(Address to, Context target, Address from, Context source, Bytes size, StreamHandle stream) {
  return gpu().copy(device_of(target), to, device_of(source), from, size, stream);
}

Status cuMemcpyHtoDAsync_v2(Address to, Address from, Bytes size, StreamHandle stream) {
  return gpu().upload(current_context, to, from, size, stream);
}
Status cuMemcpyDtoHAsync_v2(Address to, Address from, Bytes size, StreamHandle stream) {
  return gpu().download(current_context, to, from, size, stream);
}
Status cuMemsetD8Async(Address begin, unsigned char value, Bytes size, StreamHandle stream) {
  return gpu().fill(current_context, Range::of(begin, size), value, stream);
}

Status cuStreamCreate(StreamHandle* stream, unsigned) { return gpu().open_stream(current_context, stream); }
Status cuStreamDestroy_v2(StreamHandle stream) { return gpu().close_stream(current_context, stream); }
Status cuStreamGetId(StreamHandle stream, std::uint64_t* id) {
  return gpu().stream_identity(current_context, stream, id);
}
Status cuStreamIsCapturing(StreamHandle stream, int* state) {
  bool capturing = false;
  const Status status = gpu().is_capturing(current_context, stream, &capturing);
  *state = capturing ? 1 : 0;
  return status;
}
Status cuCtxGetDevice(int* device) { return give(device, current_context); }
Status cuStreamGetCtx(StreamHandle stream, Context* context) {
  int device = -1;
  const Status status = gpu().device_of(stream, &device);
  *context = context_of(device);
  return status;
}
Status cuStreamQuery(StreamHandle stream) { return gpu().query_stream(current_context, stream); }
Status cuStreamWaitEvent(StreamHandle stream, EventHandle event, unsigned) {
  return gpu().wait_event(current_context, stream, event);
}
Status cuEventCreate(EventHandle* event, unsigned) { return gpu().create_event(current_context, event); }
Status cuEventDestroy_v2(EventHandle event) { return gpu().destroy_event(current_context, event); }
Status cuEventRecord(EventHandle event, StreamHandle stream) {
  return gpu().record_event(current_context, event, stream);
}
Status cuCtxRecordEvent(Context context, EventHandle event) {
  return gpu().record_device_event(device_of(context), event);
}
Status cuEventSynchronize(EventHandle event) { return gpu().finish_event(current_context, event); }
Status cuEventElapsedTime(float* milliseconds, EventHandle first, EventHandle second) {
  double seconds = 0;
  const Status status = gpu().seconds_between(current_context, first, second, &seconds);
  *milliseconds = static_cast<float>(seconds * 1000);
  return status;
}
Status cuEventQuery(EventHandle event) { return gpu().query_event(current_context, event); }
}
