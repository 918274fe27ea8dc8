#include "components/vmm_alloc/driver/cuda_driver.h"

#include <array>
#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>

#include "components/base/mutex.h"
#include "components/vmm_alloc/driver/cuda_api.h"
#include "components/vmm_alloc/driver/nvml.h"
#include "components/vmm_alloc/driver/os.h"

namespace mmgp {
namespace {

using namespace cuda;

constexpr int kMostNumaNodes = 16;
// An older driver may create a page in RAM and then fail on later ones.
constexpr int kOldestDriverWithRamPages = 12050;
constexpr int kTriesWhileNotReady = 3;
constexpr std::chrono::milliseconds kPauseWhileNotReady{1};
// A new event is polled for about as long as creating a few pages takes, which is what its completion would save.
constexpr std::chrono::microseconds kTimeForANewEvent{200};

Api load_api() {
  void* library = os::open_cuda_library();
  if (!library) throw std::runtime_error("NVIDIA's driver library could not be loaded");
  Api api;
#define MMGP_FIND(name) api.name = reinterpret_cast<decltype(api.name)>(os::find_symbol(library, #name))
#define MMGP_REQUIRE(name, ...) \
  MMGP_FIND(name);              \
  if (!api.name) throw std::runtime_error("NVIDIA's driver library has no " #name);
  MMGP_CUDA_FUNCTIONS(MMGP_REQUIRE)
  MMGP_FIND(cuDeviceGetUuid_v2);
  MMGP_FIND(cuStreamGetId);
  MMGP_FIND(cuCtxRecordEvent);
  MMGP_FIND(cuDeviceGetLuid);
#undef MMGP_REQUIRE
#undef MMGP_FIND
  return api;
}

bool usable() { return !os::forked() && !os::exiting(); }

// While it lives, this thread's driver calls do not invalidate other streams' captures.
class Relaxed {
 public:
  explicit Relaxed(const Api& api) : api_(api), changed_(usable() && exchange()) {}
  ~Relaxed() {
    if (changed_) exchange();
  }
  Relaxed(const Relaxed&) = delete;
  Relaxed& operator=(const Relaxed&) = delete;

 private:
  bool exchange() { return api_.cuThreadExchangeStreamCaptureMode(&mode_) == Status::kOk; }

  const Api& api_;
  int mode_ = kCaptureModeRelaxed;
  const bool changed_;
};

class CudaDriver final : public Driver {
 public:
  // The first reading keeps the system's files open, for a time when the process has no descriptor left.
  CudaDriver() { os::ram_levels(); }

  std::string describe(Status status) override {
    const char* text = nullptr;
    if (!usable() || api_.cuGetErrorString(status, &text) != Status::kOk) text = nullptr;
    return "CUDA error " + std::to_string(static_cast<int>(status)) + (text ? std::string(", ") + text : "");
  }

  std::uint64_t calls() const override { return calls_.load(std::memory_order_relaxed); }

  void run_relaxed(const std::function<void()>& body) override {
    const Relaxed relaxed(api_);
    body();
  }

  void relax_thread() override {
    int mode = kCaptureModeRelaxed;
    if (usable()) api_.cuThreadExchangeStreamCaptureMode(&mode);
  }

  Status adopt_thread(int device) override {
    Context wanted = nullptr;
    Context current = nullptr;
    Status status = context_of(device, &wanted);
    if (status == Status::kOk) status = api_.cuCtxGetCurrent(&current);
    return status == Status::kOk && !current ? api_.cuCtxSetCurrent(wanted) : status;
  }

  Status enable_peer(int device, int accessor) override {
    Context owner = nullptr;
    Status status = context_of(device, &owner);
    if (status == Status::kOk) status = on(accessor, [&] { return api_.cuCtxEnablePeerAccess(owner, 0); });
    return status == kPeerAlreadyEnabled ? Status::kOk : status;
  }

  Status granularity(int device, Bytes* unit) override {
    const PageProperties plain = plain_pages(device);
    return on(device, [&] { return api_.cuMemGetAllocationGranularity(unit, &plain, 0); });
  }

  Status memory_info(int device, Bytes* free, Bytes* total) override {
    const Status status = on(device, [&] { return api_.cuMemGetInfo_v2(free, total); });
    if (status == Status::kOk && wddm_) {
      *free =
          std::min({*free, budget_left(device).value_or(*free), nvml::free_memory(uuid_of(device)).value_or(*free)});
    }
    return status;
  }

  std::optional<OtherProcessUsage> other_process_usage(int device) override {
    return usable() ? nvml::other_process_usage(uuid_of(device)) : std::nullopt;
  }

  std::vector<os::RamLevel> ram_levels() override { return os::ram_levels(); }

  bool is_under_windows() const override { return wddm_; }

  bool rations_addresses() const override { return os::rations_addresses(); }

  std::vector<int> started_devices() override {
    std::vector<int> started;
    int count = 0;
    if (!usable() || api_.cuDeviceGetCount(&count) != Status::kOk) return started;
    for (int device = 0; device < count; ++device) {
      unsigned flags = 0;
      int active = 0;
      if (api_.cuDevicePrimaryCtxGetState(device, &flags, &active) == Status::kOk && active) started.push_back(device);
    }
    return started;
  }

  Status reserve_addresses(int device, Bytes size, Address* begin) override {
    return on(device, [&] { return api_.cuMemAddressReserve(begin, size, 0, Address{}, 0); });
  }

  Status free_addresses(int device, Range range) override {
    return on(device, [&] { return api_.cuMemAddressFree(range.begin, range.size()); });
  }

  Status create_page(int device, Bytes size, PageHandle* page) override {
    return taking_memory(device, [&] {
      PageProperties properties;
      const Status status = page_properties(device, &properties);
      return status == Status::kOk ? api_.cuMemCreate(page, size, &properties, 0) : status;
    });
  }

  Status probe_ram_pages(int device) override {
    PageProperties properties;
    return taking_memory(device, [&] { return ram_page_properties(device, &properties); });
  }

  Status create_ram_page(int device, Bytes size, PageHandle* page) override {
    return taking_memory(device, [&] {
      PageProperties properties;
      Status status = ram_page_properties(device, &properties);
      if (status == Status::kOk) status = api_.cuMemCreate(page, size, &properties, 0);
      // The nearest node may be full while another is not.
      for (int node = 0; status == Status::kOutOfMemory && node < kMostNumaNodes; ++node) {
        properties.location = {kLocationNumaNode, node};
        if (api_.cuMemCreate(page, size, &properties, 0) == Status::kOk) status = Status::kOk;
      }
      return status;
    });
  }

  Status release_page(int device, PageHandle page) override {
    return on(device, [&] { return api_.cuMemRelease(page); });
  }

  Status map(int device, Range range, PageHandle page) override {
    return taking_memory(device, [&] { return api_.cuMemMap(range.begin, range.size(), 0, page, 0); });
  }

  Status grant_access(int device, Range range, int accessor) override {
    const Access access{{kLocationDevice, accessor}};
    return taking_memory(device, [&] { return api_.cuMemSetAccess(range.begin, range.size(), &access, 1); });
  }

  Status unmap(int device, Range range) override {
    return on(device, [&] { return api_.cuMemUnmap(range.begin, range.size()); });
  }

  Status allocate_plain(int device, Bytes size, Address* begin) override {
    return taking_memory(device, [&] { return api_.cuMemAlloc_v2(begin, size); });
  }

  Status free_plain(int device, Address begin) override {
    return on(device, [&] { return api_.cuMemFree_v2(begin); });
  }

  Status register_ram(int device, Range on_host, Address* on_device) override {
    return taking_memory(device, [&] {
      Status status = api_.cuMemHostRegister_v2(on_host.begin, on_host.size(), kRegisterPortableAndMapped);
      if (status != Status::kOk) return status;
      status = api_.cuMemHostGetDevicePointer_v2(on_device, on_host.begin, 0);
      if (status != Status::kOk) api_.cuMemHostUnregister(on_host.begin);
      return status;
    });
  }

  Status unregister_ram(int device, Address on_host) override {
    return on(device, [&] { return api_.cuMemHostUnregister(on_host); });
  }

  Status export_page(int device, PageHandle page, FileHandle* file) override {
    int number = -1;
    const Status status =
        on(device, [&] { return api_.cuMemExportToShareableHandle(&number, page, kHandlePosixFile, 0); });
    *file = FileHandle{number};
    return status;
  }

  Status import_page(int device, FileHandle file, PageHandle* page) override {
    return on(device, [&] { return api_.cuMemImportFromShareableHandle(page, file, kHandlePosixFile); });
  }

  Status export_plain(int device, Address begin, IpcHandle* handle) override {
    return on(device, [&] { return api_.cuIpcGetMemHandle(handle, begin); });
  }

  Status stream_identity(int device, StreamHandle stream, std::uint64_t* identity) override {
    if (!api_.cuStreamGetId) return Status::kNotSupported;
    return on(device, [&] { return api_.cuStreamGetId(stream, identity); });
  }

  Status device_of(StreamHandle stream, int* device) override {
    Context owner = nullptr;
    Context previous = nullptr;
    Status status = usable() ? api_.cuStreamGetCtx(stream, &owner) : Status::kDeinitialized;
    if (status == Status::kOk) status = api_.cuCtxGetCurrent(&previous);
    if (status == Status::kOk) status = api_.cuCtxSetCurrent(owner);
    if (status != Status::kOk) return status;
    status = api_.cuCtxGetDevice(device);
    api_.cuCtxSetCurrent(previous);
    return status;
  }

  Status is_capturing(int device, StreamHandle stream, bool* capturing) override {
    int state = 0;
    const Status status = on(device, [&] { return api_.cuStreamIsCapturing(stream, &state); });
    *capturing = state != 0 || status == kImplicitCapture;
    return status == kImplicitCapture ? Status::kOk : status;
  }

  Status query_stream(int device, StreamHandle stream) override {
    return on(device, [&] { return api_.cuStreamQuery(stream); });
  }

  Status open_stream(int device, StreamHandle* stream) override {
    return on(device, [&] { return api_.cuStreamCreate(stream, kStreamNonBlocking); });
  }

  Status close_stream(int device, StreamHandle stream) override {
    return on(device, [&] { return api_.cuStreamDestroy_v2(stream); });
  }

  Status create_event(int device, EventHandle* event) override {
    return on(device, [&] { return api_.cuEventCreate(event, kEventDisableTiming); });
  }

  Status create_timed_event(int device, EventHandle* event) override {
    return on(device, [&] { return api_.cuEventCreate(event, 0); });
  }

  Status seconds_between(int device, EventHandle first, EventHandle second, double* seconds) override {
    float milliseconds = 0;
    const Status status = on(device, [&] { return api_.cuEventElapsedTime(&milliseconds, first, second); });
    *seconds = milliseconds / 1000.0;
    return status;
  }

  Status destroy_event(int device, EventHandle event) override {
    return on(device, [&] { return api_.cuEventDestroy_v2(event); });
  }

  Status record_event(int device, EventHandle event, StreamHandle stream) override {
    return on(device, [&] { return api_.cuEventRecord(event, stream); });
  }

  Status record_device_event(int device, EventHandle event) override {
    if (!api_.cuCtxRecordEvent) return Status::kNotSupported;
    return on(device, [&] { return api_.cuCtxRecordEvent(devices_[device].context, event); });
  }

  Status query_new_event(int device, EventHandle event) override {
    return on(device, [&] {
      const auto deadline = std::chrono::steady_clock::now() + kTimeForANewEvent;
      for (;;) {
        const bool is_last = std::chrono::steady_clock::now() >= deadline;
        const Status status = api_.cuEventQuery(event);
        if (status != Status::kNotReady || is_last) return status;
      }
    });
  }

  Status query_event(int device, EventHandle event) override {
    return on(device, [&] { return api_.cuEventQuery(event); });
  }

  Status finish_event(int device, EventHandle event) override {
    return on(device, [&] { return api_.cuEventSynchronize(event); });
  }

  Status wait_event(int device, StreamHandle stream, EventHandle event) override {
    return on(device, [&] { return api_.cuStreamWaitEvent(stream, event, 0); });
  }

  Status synchronize(int device) override {
    return on(device, [&] { return api_.cuCtxSynchronize(); });
  }

  Status copy(int to_device, Address to, int from_device, Address from, Bytes size, StreamHandle stream) override {
    return in_context(from_device, [&] {
      if (to_device == from_device) return api_.cuMemcpyDtoDAsync_v2(to, from, size, stream);
      // Without peer access, mapped pages can be copied by the peer form alone.
      Context target = nullptr;
      const Status status = context_of(to_device, &target);
      if (status != Status::kOk) return status;
      return api_.cuMemcpyPeerAsync(to, target, from, devices_[from_device].context, size, stream);
    });
  }

  Status upload(int device, Address to, Address on_host, Bytes size, StreamHandle stream) override {
    return in_context(device, [&] { return api_.cuMemcpyHtoDAsync_v2(to, on_host, size, stream); });
  }

  Status download(int device, Address on_host, Address from, Bytes size, StreamHandle stream) override {
    return in_context(device, [&] { return api_.cuMemcpyDtoHAsync_v2(on_host, from, size, stream); });
  }

  Status fill(int device, Range range, unsigned char value, StreamHandle stream) override {
    return in_context(device, [&] { return api_.cuMemsetD8Async(range.begin, value, range.size(), stream); });
  }

 private:
  struct PerDevice {
    std::atomic<Context> context{nullptr};
    Mutex probing;
    bool probed MMGP_GUARDED_BY(probing) = false;
    PageProperties properties MMGP_GUARDED_BY(probing);
    std::optional<PageProperties> ram_properties MMGP_GUARDED_BY(probing);
  };

  nvml::Uuid uuid_of(int device) const {
    nvml::Uuid uuid{};
    // Only the second version names a MIG instance rather than its card.
    (api_.cuDeviceGetUuid_v2 ? api_.cuDeviceGetUuid_v2 : api_.cuDeviceGetUuid)(&uuid, device);
    return uuid;
  }

  std::optional<Bytes> budget_left(int device) const {
    os::Adapter adapter;
    const bool named =
        api_.cuDeviceGetLuid && api_.cuDeviceGetLuid(adapter.luid.data(), &adapter.node_mask, device) == Status::kOk;
    return named ? os::budget_left(adapter) : std::nullopt;
  }

  static PageProperties plain_pages(int device) {
    PageProperties properties;
    properties.location.id = device;
    return properties;
  }

  Status context_of(int device, Context* context) {
    if (!usable()) return Status::kDeinitialized;
    if (device < 0 || device >= static_cast<int>(devices_.size())) return Status::kInvalidDevice;
    *context = devices_[device].context;
    if (*context) return Status::kOk;
    // Two threads may both get here. They are given the same context, which is never released.
    Status status = api_.cuInit(0);
    // Forks are watched only from here on, because a child that is forked before the driver starts can still use CUDA.
    os::watch_process();
    if (status == Status::kOk) status = api_.cuDevicePrimaryCtxRetain(context, device);
    if (status == Status::kOk) devices_[device].context = *context;
    return status;
  }

  template <class Call>
  Status on(int device, Call call) {
    calls_.fetch_add(1, std::memory_order_relaxed);
    return in_context(device, call);
  }

  // Makes a call that takes memory. WSL answers "not ready" when it is full, so that is retried and then reported as
  // out of memory.
  template <class Call>
  Status taking_memory(int device, Call call) {
    for (int tries = 1;; ++tries) {
      const Status status = on(device, call);
      if (status != Status::kNotReady || !wddm_) return status;
      if (tries == kTriesWhileNotReady) return Status::kOutOfMemory;
      std::this_thread::sleep_for(kPauseWhileNotReady);
    }
  }

  bool means_full(Status status) const {
    return status == Status::kOutOfMemory || (wddm_ && status == Status::kNotReady);
  }

  // Runs `call` in the device's context, and leaves the thread as it was.
  template <class Call>
  Status in_context(int device, Call call) {
    Context wanted = nullptr;
    Context previous = nullptr;
    Status status = context_of(device, &wanted);
    if (status == Status::kOk) status = api_.cuCtxGetCurrent(&previous);
    if (status == Status::kOk && previous != wanted) status = api_.cuCtxSetCurrent(wanted);
    if (status != Status::kOk) return status;
    const Relaxed relaxed(api_);
    status = call();
    if (previous != wanted) api_.cuCtxSetCurrent(previous);
    return status;
  }

  bool advertises(int device, int attribute) const {
    int value = 0;
    return api_.cuDeviceGetAttribute(&value, attribute, device) == Status::kOk && value != 0;
  }

  // Whether a page can be exported or used for RDMA is fixed at its creation, and a driver may advertise a flag and
  // fail only at set-access (WSL2 does). So each choice is tried all the way, the richest first.
  Status page_properties(int device, PageProperties* properties) {
    PerDevice& state = devices_[device];
    const Lock lock(state.probing);
    if (!state.probed) {
      const bool files = advertises(device, kAttributePosixFileHandles);
      const bool rdma = advertises(device, kAttributeRdmaWithVirtualMemory);
      for (const auto& [with_files, with_rdma] :
           {std::pair{true, true}, {true, false}, {false, true}, {false, false}}) {
        if ((with_files && !files) || (with_rdma && !rdma)) continue;
        state.properties = plain_pages(device);
        state.properties.handle_types = with_files ? kHandlePosixFile : 0;
        state.properties.rdma = with_rdma ? 1 : 0;
        const Status status = with_files || with_rdma ? try_page(state.properties, device) : Status::kOk;
        if (means_full(status)) return status;  // Running out of memory says nothing about the flags.
        if (status == Status::kOk) break;
      }
      state.probed = true;
    }
    *properties = state.properties;
    return Status::kOk;
  }

  // Gives the properties of a page in pinned RAM, on the NUMA node nearest to the device.
  Status ram_page_properties(int device, PageProperties* properties) {
    PerDevice& state = devices_[device];
    const Lock lock(state.probing);
    if (!state.ram_properties) {
      int version = 0;
      api_.cuDriverGetVersion(&version);
      if (version < kOldestDriverWithRamPages) return Status::kNotSupported;
      int node = 0;
      if (api_.cuDeviceGetAttribute(&node, kAttributeNumaNode, device) != Status::kOk) return Status::kNotSupported;
      properties->location = {kLocationNumaNode, std::max(node, 0)};
      properties->handle_types = kHandlePosixFile;
      Status status = try_page(*properties, device);
      if (status != Status::kOk && !means_full(status)) {
        properties->handle_types = 0;
        status = try_page(*properties, device);
      }
      if (status != Status::kOk) return means_full(status) ? status : Status::kNotSupported;
      state.ram_properties = *properties;
    }
    *properties = *state.ram_properties;
    return Status::kOk;
  }

  Status try_page(const PageProperties& properties, int device) const {
    Bytes size = 0;
    Address address{};
    PageHandle page{};
    const Access access{{kLocationDevice, device}};
    Status status = api_.cuMemGetAllocationGranularity(&size, &properties, 0);
    if (status == Status::kOk) status = api_.cuMemAddressReserve(&address, size, 0, Address{}, 0);
    if (status != Status::kOk) return status;
    status = api_.cuMemCreate(&page, size, &properties, 0);
    if (status == Status::kOk) {
      status = api_.cuMemMap(address, size, 0, page, 0);
      if (status == Status::kOk) {
        status = api_.cuMemSetAccess(address, size, &access, 1);
        api_.cuMemUnmap(address, size);
      }
      api_.cuMemRelease(page);
    }
    api_.cuMemAddressFree(address, size);
    return status;
  }

  const Api api_ = load_api();
  const bool wddm_ = os::has_wddm();
  std::array<PerDevice, kMaxDevices> devices_;
  std::atomic<std::uint64_t> calls_{0};
};

}  // namespace

std::unique_ptr<Driver> load_cuda_driver() { return std::make_unique<CudaDriver>(); }

}  // namespace mmgp
