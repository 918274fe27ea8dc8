// Seeded jobs on streams that run late. The simulated GPU judges every use, and the heap is validated after each step.
#include <doctest/doctest.h>

#include <set>
#include <thread>

#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/testing/random_job.h"

namespace mmgp::testing {
namespace {

constexpr Bytes kVram = 192 * MiB;
constexpr Bytes kLargest = 24 * MiB;

sim::Options small_gpus(int devices, bool backed) {
  sim::Options options = gpu_of(kVram);
  options.devices = devices;
  options.backed = backed;
  return options;
}

void join_devices(Rig& rig, int devices) {
  for (int device = 0; device < devices; ++device) {
    for (int peer = 0; peer < devices; ++peer) {
      if (peer != device) rig.allocator().device(device).add_peer(peer);
    }
  }
}

void check_all_is_back(Rig& rig, int devices) {
  rig.allocator().empty_cache();
  for (int device = 0; device < devices; ++device) {
    CHECK(rig.gpu.used(device) == 0);
    CHECK(rig.counters(device).reserved_bytes.all.current == 0);
    CHECK(rig.counters(device).active_bytes.all.current == 0);
  }
  CHECK(rig.gpu.usage().mappings == 0);
}

TEST_CASE("random jobs keep every invariant") {
  std::uint64_t shortages = 0;
  std::uint64_t aliases = 0;
  for (std::uint64_t seed = 0; seed < 48; ++seed) {
    CAPTURE(seed);
    const int devices = seed % 3 == 0 ? 2 : 1;
    sim::Options options = small_gpus(devices, seed % 4 == 0);
    options.oversubscribes = seed % 5 == 0;
    options.device_events = seed % 6 != 1;
    if (seed % 7 == 0) options.largest_reservation = 64 * MiB;
    Rig rig(options);
    join_devices(rig, devices);
    RandomJob job(rig, devices, kLargest, seed);
    for (int step = 0; step < 1200; ++step) {
      job.step();
      rig.allocator().validate();
      if (rig.gpu.used(0) > kVram) FAIL("the GPU is oversubscribed");
    }
    shortages += static_cast<std::uint64_t>(job.shortages);
    aliases += rig.counters().mappings_made - rig.counters().events.pages_created;
    job.drop_all();
    check_all_is_back(rig, devices);
  }
  CHECK(shortages > 100);
  CHECK(aliases > 1000);
}

TEST_CASE("threads share the allocator") {
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    CAPTURE(seed);
    Rig rig(small_gpus(2, true));
    join_devices(rig, 2);
    std::atomic<int> allocations{0};
    std::array<std::thread, 4> threads;
    for (std::size_t i = 0; i < threads.size(); ++i) {
      threads[i] = std::thread([&, i] {
        RandomJob job(rig, 2, kLargest, 100 * seed + i);
        for (int step = 0; step < 800; ++step) {
          job.step();
          if (step % 16 == 0) rig.allocator().validate();
        }
        job.drop_all();
        allocations += job.allocations;
      });
    }
    for (std::thread& thread : threads) thread.join();
    CHECK(allocations.load() > 400);
    check_all_is_back(rig, 2);
  }
}

// Fails `length` calls in a row, from the call number `first`. Returns the name of that one, if the job got there.
std::string run_with_faults(std::uint64_t seed, int first, int length, Status status) {
  Rig rig(small_gpus(2, false));
  std::string failed;
  int calls = 0;
  rig.gpu.inject([&](const char* call) {
    const int index = calls++;
    if (index == first) failed = call;
    return index >= first && index < first + length ? status : Status::kOk;
  });
  for (bool joined = false; !joined;) {
    try {
      join_devices(rig, 2);
      joined = true;
    } catch (const DriverError& error) {
      CHECK(error.status == status);
    }
  }
  RandomJob job(rig, 2, 2 * kLargest, seed);
  for (int step = 0; step < 130; ++step) {
    try {
      job.step();
    } catch (const DriverError& error) {
      CHECK(error.status == status);
    }
    if (calls > first) rig.allocator().validate();
  }
  rig.gpu.inject({});
  job.drop_all();
  check_all_is_back(rig, 2);
  return failed;
}

TEST_CASE("any driver call may fail") {
  std::set<std::string> failed;
  const std::array<std::pair<int, Status>, 3> faults{
      {{1, Status::kUnknown}, {1, Status::kOutOfMemory}, {25, Status::kNotReady}}};
  std::uint64_t seed = 0;
  for (const auto& fault : faults) {
    ++seed;
    for (int first = 0;; ++first) {
      CAPTURE(seed);
      CAPTURE(first);
      const std::string call = run_with_faults(seed, first, fault.first, fault.second);
      if (call.empty()) break;
      failed.insert(call);
    }
  }
  for (const char* call : {"granularity", "memory_info", "reserve_addresses", "create_page", "release_page", "map",
                           "grant_access", "unmap", "stream_identity", "is_capturing", "record_device_event",
                           "create_event", "record_event", "query_event", "synchronize", "enable_peer"}) {
    CAPTURE(std::string(call));
    CHECK(failed.count(call) == 1);
  }
}

}  // namespace
}  // namespace mmgp::testing
