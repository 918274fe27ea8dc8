// Spill, regions and pinned RAM.
#include <doctest/doctest.h>

#include <cstring>
#include <random>
#include <thread>

#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/core/device/pinned.h"
#include "components/vmm_alloc/testing/random_job.h"

namespace mmgp::testing {
namespace {

constexpr AllocOptions kInRegion{false, 1};
constexpr PoolId kRegion = PoolId::of_region(1);

sim::Options machine(Bytes vram = 4 * GiB, bool ram_pages = true) {
  sim::Options options;
  options.vram = vram;
  options.ram_pages = ram_pages;
  options.backed = true;
  return options;
}

Device& spill_beyond(Rig& rig, Bytes limit, Spill spill = Spill::kAhead) {
  rig.allocator().set_limit(limit, 1);
  rig.allocator().set_spill(spill);
  return rig.allocator().device(0);
}

Bytes spilled(Rig& rig) { return rig.counters().spilled.current; }
Bytes pinned(Rig& rig) { return rig.gpu.used(sim::Memory::kRam); }

TEST_CASE("an outsized request does not spill if its caller can do with less") {
  Rig rig(machine());
  spill_beyond(rig, 32 * MiB);
  bool waives = true;
  rig.allocator().set_spill_veto([&] { return waives; });
  const Tensor operand = rig.make(10 * MiB);
  CHECK_THROWS_AS(rig.make(41 * MiB), OutOfMemory);
  CHECK(pinned(rig) == 0);
  rig.drop(rig.make(40 * MiB));
  waives = false;
  rig.drop(rig.make(41 * MiB));
  rig.drop(operand);
}

TEST_CASE("only the shortfall goes to RAM, whose pages are kept and serve nothing that VRAM could") {
  Rig rig(machine());
  spill_beyond(rig, 64 * MiB);
  const Tensor first = rig.make(41 * MiB);
  const Tensor second = rig.make(40 * MiB);
  CHECK(spilled(rig) == 17 * MiB);
  CHECK(pinned(rig) == 18 * MiB);
  rig.drop(second);
  const std::uint64_t mappings = rig.counters().mappings_made;
  for (int pass = 0; pass < 3; ++pass) rig.drop(rig.make(40 * MiB));
  CHECK(rig.counters().mappings_made <= mappings + 5);
  CHECK(rig.counters().events.synchronizations == 0);
  for (const Bytes size : {17 * MiB, 23 * MiB, 3 * KiB}) {
    const Tensor fits = rig.make(size);
    CHECK(spilled(rig) == 0);
    rig.drop(fits);
  }
  CHECK(pinned(rig) == 18 * MiB);
  rig.allocator().empty_cache();
  CHECK(pinned(rig) == 0);
  rig.drop(first);
}

TEST_CASE("a driver with no pages in RAM gets whole blocks there, and the baseline does so anyway") {
  for (const bool ram_pages : {false, true}) {
    Rig rig(machine(4 * GiB, ram_pages));
    spill_beyond(rig, 64 * MiB, ram_pages ? Spill::kWhole : Spill::kAhead);
    const Tensor first = rig.make(41 * MiB);
    for (const Bytes size : {40 * MiB, 50 * MiB, 30 * MiB}) {
      const Tensor second = rig.make(size);
      CHECK(spilled(rig) == size);
      rig.drop(second);
    }
    CHECK(pinned(rig) == 50 * MiB);
    rig.drop(first);
  }
}

TEST_CASE("headroom stays free, comes back when a library takes it, and is the last resort") {
  Rig rig(machine(256 * MiB));
  spill_beyond(rig, 0);
  rig.drop(rig.make(250 * MiB));
  CHECK(rig.gpu.used(0) == 240 * MiB);
  Address library{};
  REQUIRE(rig.gpu.allocate_plain(0, 14 * MiB, &library) == Status::kOk);
  rig.drop(rig.make(250 * MiB));
  CHECK(rig.gpu.used(0) == 240 * MiB);
  rig.gpu.free_plain(0, library);
  rig.allocator().empty_cache();
  rig.allocator().ram().set_cap(1);
  rig.drop(rig.make(250 * MiB));
  CHECK(pinned(rig) == 0);
}

TEST_CASE("the margin of RAM is kept, and then the driver's own spill is tried") {
  for (const bool oversubscribes : {false, true}) {
    sim::Options options = gpu_of(GiB);
    options.ram = 6 * GiB;
    options.oversubscribes = oversubscribes;
    Rig rig(options);
    spill_beyond(rig, 0);
    const Tensor first = rig.make(2 * GiB);
    if (oversubscribes) {
      rig.make(GiB);
      CHECK(rig.counters().driver_spilled == GiB);
    } else {
      CHECK_THROWS_WITH_AS(rig.make(GiB), doctest::Contains("less than the margin of 4.00 GiB"), OutOfMemory);
    }
    CHECK(pinned(rig) == GiB + 64 * MiB);
    rig.drop(first);
    rig.drop(rig.make(2900 * MiB));
  }
}

TEST_CASE("another cache of RAM is emptied before a spill is refused, and not sooner") {
  static std::optional<PhysicalPage> other_cache;
  sim::Options options = gpu_of(GiB);
  options.ram = 6 * GiB;
  Rig rig(options);
  PinnedBudget apart;
  Resources resources(rig.gpu, 0, apart);
  other_cache.emplace(resources, GiB, Residence::kRam);
  rig.allocator().ram().set_reclaim_hook([] { return other_cache.reset(), GiB; });
  spill_beyond(rig, 0);
  rig.make(1500 * MiB);
  CHECK(other_cache);
  CHECK_NOTHROW(rig.make(GiB));
  CHECK_FALSE(other_cache);
  other_cache.reset();
}

TEST_CASE("the message says what is where, and what to try") {
  sim::Options options = gpu_of(GiB);
  options.others = 3 * GiB;
  Rig rig(options);
  rig.make(512 * MiB);
  CHECK_THROWS_WITH(rig.make(GiB),
                    "CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity of 4.00 GiB of which "
                    "512.00 MiB is free. mmgp holds 512.00 MiB: tensors use 512.00 MiB, of which 0 bytes is spilled to "
                    "RAM, and 0 bytes is free but lies in pages that are partly in use. Other processes hold 3.00 GiB. "
                    "Try next: stop the other processes on this GPU, or mmgp.install(spill=True) or "
                    "`mmgp run --spill`, which keeps idle tensors in RAM.");
  CHECK_THROWS_WITH(rig.make(8 * GiB), doctest::Contains("Try next: mmgp.install(spill=True)"));
  CHECK_THROWS_WITH(rig.make(800 * GiB), doctest::Contains("Try next: a smaller batch"));
  rig.allocator().set_limit(600 * MiB, 1);
  CHECK_THROWS_WITH(rig.make(200 * MiB), doctest::Contains("Try next: raise the VRAM limit"));
}

TEST_CASE("a block that outlives many spilled ones goes ahead of them, until the peak has passed") {
  const auto traffic = [](Spill spill) {
    Rig rig;
    spill_beyond(rig, 96 * MiB, spill);
    const auto step = [&](Bytes temporary) {
      const Bytes before = rig.counters().spilled.added;
      for (int i = 0; i < 2; ++i) rig.drop(rig.make(4 * MiB));
      const Tensor saved = rig.make(64 * MiB);
      for (int i = 0; i < 10; ++i) rig.drop(rig.make(temporary));
      rig.drop(saved);
      return (rig.counters().spilled.added - before) / MiB;
    };
    return std::vector{step(48 * MiB), step(48 * MiB), step(48 * MiB), step(16 * MiB), step(16 * MiB)};
  };
  CHECK(traffic(Spill::kShortfall) == std::vector<Bytes>{160, 160, 160, 0, 0});
  const std::vector<Bytes> ahead = traffic(Spill::kAhead);
  CHECK(ahead[0] == 160);
  CHECK(std::max({ahead[1], ahead[2], ahead[3]}) < 16 + 16);  // The shortfall, and less than a page.
  CHECK(ahead[4] == 0);
}

TEST_CASE("nothing goes ahead that looks like a weight, or like a temporary") {
  for (const bool in_a_row : {false, true}) {
    Rig rig;
    spill_beyond(rig, 96 * MiB);
    for (int step = 0; step < 3; ++step) {
      std::vector<Tensor> kept;
      const auto make = [&] {
        for (int i = 0; i < 2; ++i) rig.drop(rig.make(4 * MiB));
        for (int i = 0; in_a_row && i < 16; ++i) kept.push_back(rig.make(MiB + 512));
        return rig.make(32 * MiB);
      };
      kept.push_back(make());
      CHECK(spilled(rig) == 0);
      for (int i = 0; i < 10; ++i) rig.drop(rig.make(80 * MiB));
      if (!in_a_row) rig.drop(make());
      for (const Tensor& each : kept) rig.drop(each);
    }
  }
}

#ifndef _WIN32  // There no page is shared.
TEST_CASE("unspill brings back what fits, at the same addresses, and leaves what another process may have") {
  Rig rig(machine());
  Device& device = spill_beyond(rig, 64 * MiB);
  const Tensor peak = rig.make(64 * MiB);
  const Tensor shared = rig.make(4 * MiB);
  const Tensor large = rig.make(80 * MiB);
  device.call(&SharedBlocks::mark_shared, shared.range.begin, 1);
  CHECK(device.call(&Spiller::unspill) == 0);
  rig.drop(peak);
  CHECK(rig.moving([&] { return device.call(&Spiller::unspill); }) == 64 * MiB);
  CHECK(pinned(rig) == 20 * MiB);
  rig.allocator().set_limit(0, 1);
  CHECK(rig.moving([&] { return device.call(&Spiller::unspill); }) == 16 * MiB);
  rig.drop(shared);
  rig.drop(large);
}
#endif

TEST_CASE("a wake with no room loses nothing, and a second sleep needs no new RAM") {
  for (const bool ram_pages : {false, true}) {
    Rig rig(machine(128 * MiB, ram_pages));
    const Tensor tensor = rig.make(70 * MiB, kMain, kInRegion);
    CHECK(rig.moving([&] { return rig.allocator().sleep(kRegion, true); }) == 70 * MiB);
    CHECK(rig.gpu.used(0) == 0);
    if (ram_pages) rig.read(tensor);
    CHECK_THROWS_WITH(rig.make(MiB, kMain, kInRegion), doctest::Contains("must be woken"));
    const Tensor other = rig.make(100 * MiB);
    CHECK_THROWS_AS(rig.allocator().wake(kRegion), OutOfMemory);
    rig.drop(other);
    CHECK(rig.moving([&] { return rig.allocator().wake(kRegion); }) == 70 * MiB);
    rig.read(tensor);
    rig.allocator().empty_cache();
    rig.gpu.inject([](const char* call) { return std::strstr(call, "_ram") ? Status::kUnknown : Status::kOk; });
    rig.moving([&] { return rig.allocator().sleep(kRegion, true) + rig.allocator().wake(kRegion); });
    rig.gpu.inject({});
    rig.drop(tensor);
    rig.allocator().empty_cache();
    CHECK(rig.gpu.used(0) + pinned(rig) == 0);
  }
}

TEST_CASE("a move that fails at any driver call leaves every byte where it can be read") {
  const std::vector<std::function<void(Allocator&)>> moves{[](Allocator& it) { it.sleep(kRegion, true); },
                                                           [](Allocator& it) { it.wake(kRegion); },
                                                           [](Allocator& it) { it.device(0).call(&Spiller::unspill); }};
  for (std::size_t move = 0; move < moves.size(); ++move) {
    for (int failing = 0, calls = 1; failing < calls; ++failing) {
      CAPTURE(move);
      CAPTURE(failing);
      Rig rig(machine());
      spill_beyond(rig, 6 * MiB);
      std::vector<Tensor> live;
      for (const Bytes size : {2 * MiB, 3 * MiB, 4 * MiB}) live.push_back(rig.make(size, kMain, kInRegion));
      rig.allocator().set_limit(0, 1);
      rig.moving([&] {
        if (move == 1) moves[0](rig.allocator());
        calls = 0;
        rig.gpu.inject([&](const char* call) {
          return std::strcmp(call, "destroy_event") != 0 && calls++ == failing ? Status::kUnknown : Status::kOk;
        });
        try {
          moves[move](rig.allocator());
        } catch (const DriverError&) {
          CHECK(calls > failing);
        }
        rig.gpu.inject({});
        return 0;
      });
      calls = std::max(calls, std::min(failing + 2, 8));
      for (const Tensor& each : live) rig.read(each);
      rig.moving([&] { return moves[move](rig.allocator()), 0; });
      for (const Tensor& each : live) rig.drop(each);
    }
  }
}

TEST_CASE("random jobs that spill keep their bytes") {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    CAPTURE(seed);
    Rig rig(machine(96 * MiB, seed % 4 != 3));
    rig.allocator().set_spill(Spill::kAhead);
    RandomJob job(rig, 1, 24 * MiB, seed);
    for (int step = 1; step <= 600; ++step) {
      job.step();
      if (step % 50 == 0) rig.moving([&] { return rig.allocator().device(0).call(&Spiller::unspill); });
      rig.allocator().validate();
    }
    CHECK(job.shortages == 0);
    CHECK(rig.counters().spilled.peak > 0);
    job.drop_all();
    rig.allocator().empty_cache();
    CHECK(rig.gpu.used(0) + pinned(rig) == 0);
  }
}

TEST_CASE("threads pin exact sizes against one cap, and the RAM outlives queued work") {
  Rig rig(machine());
  Pinned pins(rig.allocator());
  rig.allocator().ram().set_cap(100 * MiB);
  const auto work = [&](const char* owner) {
    const PinnedBlock& block = pins.pin(0, owner, 33 * MiB + 512 * KiB);
    CHECK(rig.allocator().ram().by_owner().at(owner).bytes == 33 * MiB + 512 * KiB);
    CHECK_THROWS_AS(pins.pin(0, owner, 67 * MiB), RamShort);
    rig.gpu.launch(0, kDefaultStream, Range::of(block.on_device(), 33 * MiB), 0);
    pins.unpin(block.on_host(), false);
  };
  std::thread other(work, "other");
  work("this");
  other.join();
  CHECK(pinned(rig) == 67 * MiB);
  pins.collect();
  CHECK(pinned(rig) == 0);
  CHECK(rig.allocator().ram().by_owner().empty());
}

}  // namespace
}  // namespace mmgp::testing
