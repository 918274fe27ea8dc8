// A strict simulated GPU. It notes every use that real hardware would punish, and counts and prices the calls.
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "components/vmm_alloc/driver/driver.h"
#include "components/vmm_alloc/sim/clocks.h"
#include "components/vmm_alloc/sim/memory.h"
#include "components/vmm_alloc/sim/queues.h"

namespace mmgp::sim {

struct Options {
  int devices = 1;
  Bytes vram = 8 * GiB;
  Bytes granule = 2 * MiB;
  Bytes largest_reservation = Bytes{1} << 46;
  Bytes ram = 64 * GiB;
  Bytes others = 0;               // VRAM that other processes hold, besides `vram`.
  Bytes most_pinned = ~Bytes{0};  // The driver refuses to pin more, as WSL's may.
  bool under_windows = false;
  bool rations_addresses = false;
  bool ram_pages = true;
  bool device_events = true;
  bool backed = false;          // Addresses hold real bytes.
  bool oversubscribes = false;  // As on Windows, pages are created beyond the VRAM without an error.
  bool is_eager = false;        // Copies run as soon as they are queued, so that the CPU can stand in for kernels.
  // Bytes a second, each way. With a bus, work takes time and touches nothing, so its order is not judged.
  double bus_rate = 0;
};

struct Usage {
  std::uint64_t calls = 0;
  double microseconds = 0;
  std::size_t pages = 0;
  std::size_t mappings = 0;
  std::size_t events = 0;
  Bytes address_space = 0;
};

class Gpu final : public Driver {
 public:
  // A fault hook is called before every driver call, with the method's name. Any result but kOk fails the call.
  using Fault = std::function<Status(const char* call)>;

  explicit Gpu(const Options& options = {}) : options_(options), memory_(options.granule, options.backed) {}

  std::string describe(Status status) override;
  std::uint64_t calls() const override { return usage().calls; }
  void run_relaxed(const std::function<void()>& body) override { body(); }
  void relax_thread() override {}
  Status adopt_thread(int device) override;
  Status enable_peer(int device, int accessor) override;
  Status granularity(int device, Bytes* unit) override;
  Status memory_info(int device, Bytes* free, Bytes* total) override;
  std::optional<OtherProcessUsage> other_process_usage(int /*device*/) override {
    return OtherProcessUsage{options_.others};
  }
  std::vector<os::RamLevel> ram_levels() override;
  bool is_under_windows() const override { return options_.under_windows; }
  bool rations_addresses() const override { return options_.rations_addresses; }
  std::vector<int> started_devices() override;
  Status reserve_addresses(int device, Bytes size, Address* begin) override;
  Status free_addresses(int device, Range range) override;
  Status create_page(int device, Bytes size, PageHandle* page) override;
  Status probe_ram_pages(int device) override;
  Status create_ram_page(int device, Bytes size, PageHandle* page) override;
  Status release_page(int device, PageHandle page) override;
  Status map(int device, Range range, PageHandle page) override;
  Status grant_access(int device, Range range, int accessor) override;
  Status unmap(int device, Range range) override;
  Status allocate_plain(int device, Bytes size, Address* begin) override;
  Status free_plain(int device, Address begin) override;
  Status register_ram(int device, Range on_host, Address* on_device) override;
  Status unregister_ram(int device, Address on_host) override;
  // Pages can be shared if they are backed, and ordinary allocations never.
  Status export_page(int device, PageHandle page, FileHandle* file) override;
  Status import_page(int device, FileHandle file, PageHandle* page) override;
  Status export_plain(int device, Address begin, IpcHandle* handle) override;
  Status stream_identity(int device, StreamHandle stream, std::uint64_t* identity) override;
  Status device_of(StreamHandle stream, int* device) override;
  Status is_capturing(int device, StreamHandle stream, bool* capturing) override;
  Status query_stream(int device, StreamHandle stream) override;
  Status open_stream(int device, StreamHandle* stream) override;
  Status close_stream(int device, StreamHandle stream) override;
  Status create_event(int device, EventHandle* event) override;
  Status create_timed_event(int device, EventHandle* event) override { return create_event(device, event); }
  Status seconds_between(int device, EventHandle first, EventHandle second, double* seconds) override;
  Status destroy_event(int device, EventHandle event) override;
  Status record_event(int device, EventHandle event, StreamHandle stream) override;
  Status record_device_event(int device, EventHandle event) override;
  Status query_event(int device, EventHandle event) override;
  Status query_new_event(int device, EventHandle event) override { return query_event(device, event); }
  Status finish_event(int device, EventHandle event) override;
  Status wait_event(int device, StreamHandle stream, EventHandle event) override;
  Status synchronize(int device) override;
  Status copy(int to_device, Address to, int from_device, Address from, Bytes size, StreamHandle stream) override;
  Status upload(int device, Address to, Address on_host, Bytes size, StreamHandle stream) override;
  Status download(int device, Address on_host, Address from, Bytes size, StreamHandle stream) override;
  Status fill(int device, Range range, unsigned char value, StreamHandle stream) override;

  // The methods from here on play the application's part. They are not counted, and no fault is injected into them.
  StreamHandle create_stream(int device);
  void destroy_stream(int device, StreamHandle stream);
  void set_capturing(int device, StreamHandle stream, bool capturing);
  // Queues a kernel that uses `range` on behalf of `owner`. `body` runs late, and must not call this object.
  void launch(int device, StreamHandle stream, Range range, std::uint64_t owner, std::function<void()> body = {});
  // Makes `waiter` wait for what is queued on `stream` now.
  void order(int device, StreamHandle stream, int waiter_device, StreamHandle waiter);
  void finish_stream(int device, StreamHandle stream);
  void advance(std::uint64_t choice);
  // Marks the physical bytes behind `range` as owned, or no longer so. Two owners of one byte are a violation.
  void claim(int device, Range range);
  void unclaim(int device, Range range);
  // Updates the claims after claimed addresses have deliberately been given other pages, or none.
  void follow_moves();

  // The simulated time, which only passes if there is a bus. It takes no lock.
  Clocks& clocks() { return clocks_; }

  void inject(Fault fault);
  bool is_device_address(Address address) const;
  bool is_registered(Address address) const;
  // Returns the bytes of VRAM in use on a device, or of pinned RAM if `device` is Memory::kRam.
  Bytes used(int device) const;
  Usage usage() const;
  // Notes a violation if anything that the driver handed out has not come back.
  void check_no_leak();
  std::vector<std::string> violations() const;

 private:
  template <class Body>
  Status checked(Body body);
  template <class Body>
  Status call(const char* name, int device, double price, Body body);

  void claim_bytes(int device, Range range);
  void pay(double microseconds);
  void queue_transfer(int device, Range to, Range from, StreamHandle stream, Clocks::Direction direction);

  const Options options_;
  mutable std::mutex mutex_;
  Memory memory_;
  Queues queues_;
  Clocks clocks_{options_.bus_rate};
  std::map<Address, Range> claims_;                   // These are the claimed physical ranges, keyed by their end.
  std::map<Address, std::pair<Range, int>> claimed_;  // These are the claimed address ranges, with their devices.
  std::map<Address, Range> plain_;
  Fault fault_;
  Usage usage_;
  std::vector<std::string> violations_;
};

}  // namespace mmgp::sim
