#include "components/vmm_alloc/sim/gpu.h"

#include <cstring>
#include <numeric>
#include <type_traits>

#include "components/vmm_alloc/sim/prices.h"
#include "components/vmm_alloc/sim/violation.h"

namespace mmgp::sim {
namespace {

template <class Body>
Status status_of(Body& body) {
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return Status::kOk;
  } else {
    return body();
  }
}

Status ready_if(bool ready) { return ready ? Status::kOk : Status::kNotReady; }

}  // namespace

template <class Body>
Status Gpu::checked(Body body) {
  const std::lock_guard lock(mutex_);
  try {
    return status_of(body);
  } catch (const Violation& violation) {
    violations_.emplace_back(violation.what());
    return Status::kInvalidValue;
  }
}

template <class Body>
Status Gpu::call(const char* name, int device, double price, Body body) {
  return checked([&] {
    ++usage_.calls;
    pay(price);
    if (device < 0 || device >= options_.devices) return Status::kInvalidDevice;
    const Status injected = fault_ ? fault_(name) : Status::kOk;
    return injected == Status::kOk ? status_of(body) : injected;
  });
}

void Gpu::pay(double microseconds) {
  usage_.microseconds += microseconds;
  clocks_.spend(microseconds / 1e6);
}

std::string Gpu::describe(Status status) { return "simulated error " + std::to_string(static_cast<int>(status)); }

Status Gpu::adopt_thread(int device) {
  return call(__func__, device, 0, [] {});
}

Status Gpu::enable_peer(int device, int accessor) {
  return call(__func__, device, 0,
              [&] { return accessor >= 0 && accessor < options_.devices ? Status::kOk : Status::kInvalidDevice; });
}

Status Gpu::granularity(int device, Bytes* unit) {
  return call(__func__, device, 0, [&] { *unit = options_.granule; });
}

Status Gpu::memory_info(int device, Bytes* free, Bytes* total) {
  return call(__func__, device, price::kMemoryInfo, [&] {
    *free = excess(options_.vram, memory_.used(device));
    *total = options_.vram + options_.others;
  });
}

std::vector<os::RamLevel> Gpu::ram_levels() { return {{options_.ram, excess(options_.ram, used(Memory::kRam))}}; }

std::vector<int> Gpu::started_devices() {
  std::vector<int> all(static_cast<std::size_t>(options_.devices));
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Status Gpu::reserve_addresses(int device, Bytes size, Address* begin) {
  return call(__func__, device, price::kAddressCall, [&] {
    return size > options_.largest_reservation ? Status::kOutOfMemory : memory_.reserve(size, begin);
  });
}

Status Gpu::free_addresses(int device, Range range) {
  return call(__func__, device, price::kAddressCall, [&] { memory_.free_addresses(range); });
}

Status Gpu::create_page(int device, Bytes size, PageHandle* page) {
  return call(__func__, device, price::create(size), [&] {
    if (!options_.oversubscribes && size > excess(options_.vram, memory_.used(device))) return Status::kOutOfMemory;
    *page = memory_.create(device, size);
    return Status::kOk;
  });
}

Status Gpu::probe_ram_pages(int device) {
  return call(__func__, device, 0, [&] { return options_.ram_pages ? Status::kOk : Status::kNotSupported; });
}

Status Gpu::create_ram_page(int device, Bytes size, PageHandle* page) {
  return call(__func__, device, price::pin(size), [&] {
    if (!options_.ram_pages) return Status::kNotSupported;
    if (size > excess(options_.most_pinned, memory_.used(Memory::kRam))) return Status::kOutOfMemory;
    *page = memory_.create(Memory::kRam, size);
    return Status::kOk;
  });
}

Status Gpu::release_page(int device, PageHandle page) {
  return call(__func__, device, 0, [&] { pay(price::release(memory_.release(page))); });
}

Status Gpu::map(int device, Range range, PageHandle page) {
  return call(__func__, device, price::map(range.size()), [&] { memory_.map(range, page); });
}

Status Gpu::grant_access(int device, Range range, int accessor) {
  return call(__func__, device, 0, [&] {
    if (accessor < 0 || accessor >= options_.devices) return Status::kInvalidDevice;
    memory_.grant(range, accessor);
    clocks_.finish_running_copies();
    return Status::kOk;
  });
}

Status Gpu::unmap(int device, Range range) {
  return call(__func__, device, 0, [&] {
    require(!queues_.may_use(range), "an address is unmapped under queued work");
    pay(price::kUnmap * static_cast<double>(memory_.unmap(range)));
  });
}

Status Gpu::allocate_plain(int device, Bytes size, Address* begin) {
  const Bytes whole = round_up(size, options_.granule);
  return call(__func__, device, price::create(whole) + price::map(whole), [&] {
    if (!options_.oversubscribes && whole > excess(options_.vram, memory_.used(device))) return Status::kOutOfMemory;
    if (const Status status = memory_.reserve(whole, begin); status != Status::kOk) return status;
    const Range range = plain_[*begin] = Range::of(*begin, whole);
    const PageHandle page = memory_.create(device, whole);
    memory_.map(range, page);
    memory_.release(page);
    for (int accessor = 0; accessor < options_.devices; ++accessor) memory_.grant(range, accessor);
    return Status::kOk;
  });
}

Status Gpu::free_plain(int device, Address begin) {
  return call(__func__, device, price::kUnmap, [&] {
    require(plain_.count(begin) == 1, "an address that was not allocated is freed");
    const Range range = plain_.extract(begin).mapped();
    require(!queues_.may_use(range), "an allocation is freed under queued work");
    memory_.unmap(range);
    memory_.free_addresses(range);
  });
}

Status Gpu::register_ram(int device, Range on_host, Address* on_device) {
  return call(__func__, device, price::pin(on_host.size()), [&] {
    if (on_host.size() > excess(options_.most_pinned, memory_.used(Memory::kRam))) return Status::kOutOfMemory;
    memory_.register_ram(on_host);
    *on_device = on_host.begin;
    return Status::kOk;
  });
}

Status Gpu::unregister_ram(int device, Address on_host) {
  return call(__func__, device, price::kUnmap,
              [&] { require(!queues_.may_use(memory_.unregister_ram(on_host)), "RAM is unpinned under queued work"); });
}

Status Gpu::export_page(int device, PageHandle page, FileHandle* file) {
  return call(__func__, device, price::kAddressCall, [&] { return memory_.export_page(page, file); });
}

Status Gpu::import_page(int device, FileHandle file, PageHandle* page) {
  return call(__func__, device, price::kAddressCall, [&] { return memory_.import_page(file, page); });
}

Status Gpu::export_plain(int device, Address /*begin*/, IpcHandle* /*handle*/) {
  return call(__func__, device, 0, [] { return Status::kNotSupported; });
}

Status Gpu::stream_identity(int device, StreamHandle stream, std::uint64_t* identity) {
  return call(__func__, device, price::kStreamCall, [&] {
    require(!queues_.is_capturing(device, stream), "a capturing stream is asked for its identity");
    *identity = queues_.identity(device, stream);
  });
}

Status Gpu::device_of(StreamHandle stream, int* device) {
  return call(__func__, 0, price::kStreamCall, [&] { *device = queues_.device_of(stream); });
}

Status Gpu::is_capturing(int device, StreamHandle stream, bool* capturing) {
  return call(__func__, device, price::kStreamCall, [&] { *capturing = queues_.is_capturing(device, stream); });
}

Status Gpu::query_stream(int device, StreamHandle stream) {
  return call(__func__, device, price::kStreamCall,
              [&] { return ready_if(queues_.query_stream(device, stream) && clocks_.is_idle(stream)); });
}

Status Gpu::open_stream(int device, StreamHandle* stream) {
  return call(__func__, device, price::kStreamCall, [&] { *stream = queues_.create_stream(device); });
}

Status Gpu::close_stream(int device, StreamHandle stream) {
  return call(__func__, device, price::kStreamCall, [&] { queues_.destroy_stream(device, stream); });
}

Status Gpu::seconds_between(int device, EventHandle first, EventHandle second, double* seconds) {
  return call(__func__, device, price::kStreamCall, [&] {
    require(queues_.query_event(first) && queues_.query_event(second), "an event is timed before it has completed");
    *seconds = clocks_.time_of(second) - clocks_.time_of(first);
  });
}

Status Gpu::create_event(int device, EventHandle* event) {
  return call(__func__, device, price::kStreamCall, [&] { *event = queues_.create_event(device); });
}

Status Gpu::destroy_event(int device, EventHandle event) {
  return call(__func__, device, price::kStreamCall, [&] { queues_.destroy_event(event); });
}

Status Gpu::record_event(int device, EventHandle event, StreamHandle stream) {
  return call(__func__, device, price::kStreamCall, [&] {
    queues_.record(device, event, stream);
    clocks_.record(event, stream);
  });
}

Status Gpu::record_device_event(int device, EventHandle event) {
  if (!options_.device_events) return Status::kNotSupported;
  return call(__func__, device, price::kStreamCall, [&] {
    queues_.record_all(device, event);
    clocks_.record_all(event);
  });
}

Status Gpu::query_event(int device, EventHandle event) {
  return call(__func__, device, price::kStreamCall,
              [&] { return ready_if(queues_.query_event(event) && clocks_.has_passed(event)); });
}

Status Gpu::finish_event(int device, EventHandle event) {
  return call(__func__, device, price::kStreamCall, [&] {
    queues_.synchronize_event(event);
    clocks_.finish(event);
  });
}

Status Gpu::wait_event(int device, StreamHandle stream, EventHandle event) {
  return call(__func__, device, price::kStreamCall, [&] {
    queues_.wait(device, stream, event);
    clocks_.wait(stream, event);
  });
}

Status Gpu::synchronize(int device) {
  return call(__func__, device, price::kStreamCall, [&] {
    queues_.synchronize(device);
    clocks_.finish_all();
  });
}

Status Gpu::copy(int to_device, Address to, int from_device, Address from, Bytes size, StreamHandle stream) {
  return call(__func__, from_device, price::kStreamCall, [&] {
    const Range source = Range::of(from, size);
    const Range target = Range::of(to, size);
    const Touch read{0, source, memory_.translate(source, from_device)};
    const Touch write{0, target, memory_.translate(target, to_device)};
    queues_.launch(from_device, stream, read, {});
    queues_.launch(from_device, stream, write, [=, backed = options_.backed] {
      if (backed) std::memmove(reinterpret_cast<void*>(raw(to)), reinterpret_cast<void*>(raw(from)), size);
    });
  });
}

Status Gpu::upload(int device, Address to, Address on_host, Bytes size, StreamHandle stream) {
  return call(__func__, device, price::kCopyCall, [&] {
    queue_transfer(device, Range::of(to, size), Range::of(on_host, size), stream, Clocks::kToDevice);
  });
}

Status Gpu::download(int device, Address on_host, Address from, Bytes size, StreamHandle stream) {
  return call(__func__, device, price::kCopyCall, [&] {
    queue_transfer(device, Range::of(on_host, size), Range::of(from, size), stream, Clocks::kToHost);
  });
}

// A transfer may read bytes that have a new owner, if nobody wants its result. What it writes has an owner of its own,
// so it must be ordered both after and before all other work on those bytes.
void Gpu::queue_transfer(int device, Range to, Range from, StreamHandle stream, Clocks::Direction direction) {
  if (options_.bus_rate > 0) return clocks_.transfer(stream, direction, to.size());
  memory_.translate(from, device);
  queues_.launch(device, stream, {0, from, {}}, {});
  queues_.launch(device, stream, {~usage_.calls, to, memory_.translate(to, device)}, [=, backed = options_.backed] {
    if (backed)
      std::memcpy(reinterpret_cast<void*>(raw(to.begin)), reinterpret_cast<void*>(raw(from.begin)), to.size());
  });
  if (options_.is_eager) queues_.synchronize_stream(device, stream);
}

Status Gpu::fill(int device, Range range, unsigned char value, StreamHandle stream) {
  return call(__func__, device, price::kCopyCall, [&] {
    queues_.launch(device, stream, {0, range, memory_.translate(range, device)}, [=, backed = options_.backed] {
      if (backed) std::memset(reinterpret_cast<void*>(raw(range.begin)), value, range.size());
    });
    if (options_.is_eager) queues_.synchronize_stream(device, stream);
  });
}

StreamHandle Gpu::create_stream(int device) {
  const std::lock_guard lock(mutex_);
  return queues_.create_stream(device);
}

void Gpu::destroy_stream(int device, StreamHandle stream) {
  checked([&] { queues_.destroy_stream(device, stream); });
}

void Gpu::set_capturing(int device, StreamHandle stream, bool capturing) {
  checked([&] { queues_.set_capturing(device, stream, capturing); });
}

void Gpu::launch(int device, StreamHandle stream, Range range, std::uint64_t owner, std::function<void()> body) {
  checked([&] { queues_.launch(device, stream, {owner, range, memory_.translate(range, device)}, std::move(body)); });
}

void Gpu::order(int device, StreamHandle stream, int waiter_device, StreamHandle waiter) {
  checked([&] {
    const EventHandle event = queues_.create_event(device);
    queues_.record(device, event, stream);
    queues_.wait(waiter_device, waiter, event);
    queues_.destroy_event(event);
  });
}

void Gpu::finish_stream(int device, StreamHandle stream) {
  checked([&] { queues_.synchronize_stream(device, stream); });
}

void Gpu::advance(std::uint64_t choice) {
  checked([&] { queues_.advance(choice); });
}

void Gpu::claim(int device, Range range) {
  checked([&] {
    claimed_[range.begin] = {range, device};
    claim_bytes(device, range);
  });
}

void Gpu::claim_bytes(int device, Range range) {
  for (const Range physical : memory_.translate(range, device)) {
    const auto next = claims_.upper_bound(physical.begin);
    require(next == claims_.end() || !next->second.overlaps(physical), "a byte has two live owners");
    claims_[physical.end] = physical;
  }
}

void Gpu::follow_moves() {
  checked([&] {
    claims_.clear();
    for (const auto& [begin, claim] : claimed_) {
      if (memory_.is_mapped(begin)) claim_bytes(claim.second, claim.first);
    }
  });
}

void Gpu::unclaim(int device, Range range) {
  checked([&] {
    claimed_.erase(range.begin);
    for (const Range physical : memory_.translate(range, device)) {
      require(claims_.erase(physical.end) == 1, "a live allocation's bytes moved");
    }
  });
}

void Gpu::inject(Fault fault) {
  const std::lock_guard lock(mutex_);
  fault_ = std::move(fault);
}

bool Gpu::is_device_address(Address address) const {
  const std::lock_guard lock(mutex_);
  return memory_.is_reserved(address);
}

bool Gpu::is_registered(Address address) const {
  const std::lock_guard lock(mutex_);
  return memory_.is_registered(address);
}

Bytes Gpu::used(int device) const {
  const std::lock_guard lock(mutex_);
  return memory_.used(device);
}

Usage Gpu::usage() const {
  const std::lock_guard lock(mutex_);
  return {usage_.calls,       usage_.microseconds, memory_.pages(),
          memory_.mappings(), queues_.events(),    memory_.address_space()};
}

void Gpu::check_no_leak() {
  checked([&] {
    require(memory_.pages() == 0, "a page leaked");
    require(memory_.used(Memory::kRam) == 0, "pinned RAM leaked");
    require(memory_.address_space() == 0, "a reservation leaked");
    require(queues_.events() == 0, "an event leaked");
  });
}

std::vector<std::string> Gpu::violations() const {
  const std::lock_guard lock(mutex_);
  return violations_;
}

}  // namespace mmgp::sim
