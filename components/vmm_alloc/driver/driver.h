// The allocator's whole view of the GPU. `cuda_driver.h` is the real one and `sim/` the simulated one.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "components/base/system_ram.h"
#include "components/base/units.h"

namespace mmgp {

// CUDA's own result codes. The real driver may return others than those named here.
enum class Status : int {
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kDeinitialized = 4,
  kInvalidDevice = 101,
  kOperatingSystem = 304,
  kInvalidHandle = 400,
  kNotReady = 600,
  kNotSupported = 801,
  kIllegalInCapture = 900,
  kUnknown = 999,
};

enum class PageHandle : std::uint64_t {};
enum class EventHandle : std::uint64_t {};
enum class StreamHandle : std::uint64_t {};
enum class FileHandle : std::int64_t {};
// The CUDA IPC handle by which other processes open a cudaMalloc allocation.
using IpcHandle = std::array<char, 64>;

constexpr FileHandle kNoFile{-1};

constexpr int kMaxDevices = 128;  // PyTorch counts devices in a signed byte.

constexpr StreamHandle kDefaultStream{0};
// The per-thread default stream has one handle, but is a different stream in each thread.
constexpr StreamHandle kPerThreadStream{2};

// The VRAM of a device's other processes.
struct OtherProcessUsage {
  Bytes bytes = 0;
  bool includes_this_one = false;  // This is set if this process could not be told from the others.
};

// Any call may fail, and one that fails has changed nothing. Any thread may call, whichever context is current in
// it. Passing a stream that has been destroyed is undefined behaviour: the driver may crash.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual std::string describe(Status status) = 0;
  // How many calls have been made to manage memory and streams, on any device.
  virtual std::uint64_t calls() const = 0;

  // Runs somebody else's code in a mode in which its driver calls do not invalidate a capture.
  virtual void run_relaxed(const std::function<void()>& body) = 0;
  // Leaves this thread in relaxed capture mode, in which its driver calls do not invalidate a capture.
  virtual void relax_thread() = 0;
  // Makes the device's context current in this thread if none is, as the CUDA runtime's own allocation would.
  virtual Status adopt_thread(int device) = 0;
  // Lets `accessor` use the ordinary allocations of `device`. Pages need `grant_access` instead.
  virtual Status enable_peer(int device, int accessor) = 0;
  // Gives the unit of all page sizes and mapped addresses.
  virtual Status granularity(int device, Bytes* unit) = 0;
  virtual Status memory_info(int device, Bytes* free, Bytes* total) = 0;
  virtual std::optional<OtherProcessUsage> other_process_usage(int device) = 0;
  virtual std::vector<os::RamLevel> ram_levels() = 0;
  // Whether Windows manages the GPU, as it also does under WSL. It moves memory out to RAM before the card is full.
  virtual bool is_under_windows() const = 0;
  // Whether reserved addresses count against a limit of the process, as under `ulimit -v`.
  virtual bool rations_addresses() const = 0;
  // Returns the devices whose primary context is active, whoever started it.
  virtual std::vector<int> started_devices() = 0;

  virtual Status reserve_addresses(int device, Bytes size, Address* begin) = 0;
  // `range` is one whole reservation, with nothing mapped in it.
  virtual Status free_addresses(int device, Range range) = 0;
  virtual Status create_page(int device, Bytes size, PageHandle* page) = 0;
  // Returns kNotSupported if the driver cannot create pages in pinned RAM. Such pages are mapped like any others.
  virtual Status probe_ram_pages(int device) = 0;
  virtual Status create_ram_page(int device, Bytes size, PageHandle* page) = 0;
  // The page's memory is freed once its last mapping is gone too.
  virtual Status release_page(int device, PageHandle page) = 0;
  // `range` is reserved, unmapped and as large as the page. A page may be mapped many times.
  virtual Status map(int device, Range range, PageHandle page) = 0;
  // Lets the device `accessor` read and write `range`, which is made of whole mappings.
  virtual Status grant_access(int device, Range range, int accessor) = 0;
  // Unmapping does not wait. If queued work still uses `range`, the context dies.
  virtual Status unmap(int device, Range range) = 0;

  // Makes an ordinary allocation, as cudaMalloc does. No queued work may use one that is freed.
  virtual Status allocate_plain(int device, Bytes size, Address* begin) = 0;
  virtual Status free_plain(int device, Address begin) = 0;

  // Pins the process's own RAM, for every device. No queued work may use a range that is unregistered.
  virtual Status register_ram(int device, Range on_host, Address* on_device) = 0;
  virtual Status unregister_ram(int device, Address on_host) = 0;

  // The caller closes the file. A process that imports it has a handle of its own to the page, which it must release.
  virtual Status export_page(int device, PageHandle page, FileHandle* file) = 0;
  virtual Status import_page(int device, FileHandle file, PageHandle* page) = 0;
  virtual Status export_plain(int device, Address begin, IpcHandle* handle) = 0;

  // Gives a number that no other stream of this process has had, even if the stream's handle has been used before.
  virtual Status stream_identity(int device, StreamHandle stream, std::uint64_t* identity) = 0;
  // Gives the device of a stream that was created. It must not be asked about a default stream.
  virtual Status device_of(StreamHandle stream, int* device) = 0;
  virtual Status is_capturing(int device, StreamHandle stream, bool* capturing) = 0;
  // Returns kNotReady while work is queued. It is illegal on a stream that is capturing.
  virtual Status query_stream(int device, StreamHandle stream) = 0;
  // Creates a stream that does not wait for the default stream.
  virtual Status open_stream(int device, StreamHandle* stream) = 0;
  virtual Status close_stream(int device, StreamHandle stream) = 0;
  virtual Status create_event(int device, EventHandle* event) = 0;
  // Creates an event that notes when it completes, which makes it slower to record.
  virtual Status create_timed_event(int device, EventHandle* event) = 0;
  // Gives the time between two timed events, which must both have completed.
  virtual Status seconds_between(int device, EventHandle first, EventHandle second, double* seconds) = 0;
  virtual Status destroy_event(int device, EventHandle event) = 0;
  virtual Status record_event(int device, EventHandle event, StreamHandle stream) = 0;
  // Records an event that follows all work queued on the device, on any stream. It is illegal during a capture, and
  // returns kNotSupported before CUDA 12.5.
  virtual Status record_device_event(int device, EventHandle event) = 0;
  // Returns kNotReady until the work ahead of the event has run.
  virtual Status query_event(int device, EventHandle event) = 0;
  // Polls an event that has just been recorded for a moment, since it takes time to complete even on an idle device.
  virtual Status query_new_event(int device, EventHandle event) = 0;
  // Blocks the calling thread until the event has completed.
  virtual Status finish_event(int device, EventHandle event) = 0;
  // Work queued on `stream` from now on runs after the event, which may be another device's. The CPU does not wait.
  virtual Status wait_event(int device, StreamHandle stream, EventHandle event) = 0;
  // Waits for all of the device's streams, destroyed ones included. Illegal during a capture.
  virtual Status synchronize(int device) = 0;

  // `stream` is the source device's. Works whether or not the two devices have access to each other.
  virtual Status copy(int to_device, Address to, int from_device, Address from, Bytes size, StreamHandle stream) = 0;
  // These two queue a copy between the device and pinned RAM.
  virtual Status upload(int device, Address to, Address on_host, Bytes size, StreamHandle stream) = 0;
  virtual Status download(int device, Address on_host, Address from, Bytes size, StreamHandle stream) = 0;
  virtual Status fill(int device, Range range, unsigned char value, StreamHandle stream) = 0;
};

}  // namespace mmgp
