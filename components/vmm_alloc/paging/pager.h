// Pages storages between VRAM and RAM, for all devices. It knows no framework: one tells it of its operators.
#pragma once

#include "components/vmm_alloc/paging/operator_steps.h"

namespace mmgp::paging {

// See mmgp_paging in api/vmm_alloc.h.
enum class Mode { kOff, kWatching, kOn, kChecking };

// Any thread may call any method, with a Caller of its own.
class Pager {
 public:
  struct Stats {
    Stat paged_out;
    Bytes twins = 0;
    Bus::Totals moved;
    Bytes fixed = 0;
  };

  // With no `source`, twins lie in pinned RAM, which is pinned on another thread.
  explicit Pager(Allocator& allocator, TwinHeap::Source source = nullptr);
  ~Pager();
  Pager(const Pager&) = delete;
  Pager& operator=(const Pager&) = delete;

  void connect(const Framework& framework, std::function<std::string()> line_of_caller = nullptr);
  void set_mode(Mode mode);
  bool is_off() const { return mode_.load(std::memory_order_relaxed) == Mode::kOff; }
  // An empty sink ends the recording.
  void set_recording(const TraceSink& sink);
  void flush_recording();

  // Allocates as the Allocator does, but evicts before it would wait for the device or spill.
  AllocResult allocate(Caller& caller, Bytes size, StreamRef stream, AllocOptions options);
  // Forgets the storage that points to this address. Returns its block, which the caller must free, or else 0.
  Address bury(Address address);

  void begin(Caller& caller, Operator op);
  void use(Caller& caller, const OperatorSteps::Request& request);
  void end(Caller& caller, bool was_on_gpu, const char* reason);
  // Lets go of all that a thread holds, as it ends.
  void retire(Caller& caller);

  // Fetches what fits in the free VRAM, and returns the bytes.
  Bytes bring_back(int device);
  // Gives back the pinned RAM that no paged-out storage needs, and says whether there was any. Unless it is forced, it
  // keeps that of a device which still has storages paged out.
  bool release_ram(bool is_forced);
  Bytes evictable(int device);
  bool tracks_any();
  bool could_move(const Caller& caller, void* key);
  // Calls `visit` with the address under which the allocator's observer knows a live storage. Nothing moves meanwhile.
  void with_address_of(void* key, const std::function<void(Address)>& visit);
  Stats stats(int device);
  void reset_peak(int device);
  std::vector<Site> sites();

 private:
  struct PerDevice {
    PerDevice(Allocator& allocator, int index, Registry& registry, TwinHeap::Source source, std::launch launch)
        : parts(allocator, index, registry, std::move(source), launch) {}

    DeviceParts parts;
    OperatorSteps steps{parts};
    std::uint64_t shortages = 0;
  };

  PerDevice& on(int device);
  void configure(int device, DeviceParts& parts);
  std::optional<AllocResult> allocate_by_evicting(Bytes size, StreamRef stream, AllocOptions options);
  bool make_room(Bytes size, int device);
  void note_allocation(Caller& caller, const AllocResult& result, Bytes size, StreamRef stream);
  void end_holds(Caller& caller, std::uint64_t until);

  Allocator& allocator_;
  const TwinHeap::Source source_;
  std::atomic<Mode> mode_{Mode::kOff};
  Registry registry_{allocator_};
  TraceSink sink_;
  std::map<int, std::unique_ptr<PerDevice>> devices_;
  std::array<std::atomic<PerDevice*>, kMaxDevices> known_{};  // These can be read without the lock.
};

}  // namespace mmgp::paging
