// Limits, shortages, counters and bad calls.
#include <doctest/doctest.h>

#include <cstring>

#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/testing/rig.h"

namespace mmgp::testing {
namespace {

TEST_CASE("an empty block and the address 0 cost no driver call") {
  Rig rig;
  CHECK(rig.allocator().allocate(0, kMain).address == Address{});
  rig.allocator().record_stream(Address{}, kMain);
  rig.allocator().free(Address{});
  rig.allocator().empty_cache();
  CHECK(rig.gpu.usage().calls == 0);
}

TEST_CASE("a free that does not name a live block is refused") {
  Rig rig;
  const Tensor tensor = rig.make(4 * MiB);
  CHECK_THROWS_AS(rig.allocator().free(tensor.range.begin + 512), std::invalid_argument);
  CHECK_THROWS_AS(rig.allocator().free(Address{4096}), std::invalid_argument);
  rig.drop(tensor);
  CHECK_THROWS_AS(rig.allocator().free(tensor.range.begin), std::invalid_argument);
}

TEST_CASE("a request that cannot fit fails without a wait, and keeps nothing") {
  Rig rig(gpu_of(GiB));
  rig.make(512 * MiB);
  const sim::Usage before = rig.gpu.usage();
  for (const Bytes size : {513 * MiB, Bytes{1} << 50, ~Bytes{0}}) {
    CHECK_THROWS_WITH_AS(rig.make(size), doctest::Contains("CUDA out of memory. Tried to allocate"), OutOfMemory);
  }
  CHECK(rig.gpu.usage().pages == before.pages);
  CHECK(rig.gpu.usage().address_space == before.address_space);
  CHECK(rig.counters().events.failures == 3);
  CHECK(rig.counters().events.synchronizations == 0);
  CHECK_NOTHROW(rig.make(512 * MiB));
}

TEST_CASE("the lowest limit holds, and lowering one releases the cache") {
  Rig rig(gpu_of(GiB));
  rig.drop(rig.make(GiB));
  rig.allocator().set_fraction(0, 0.5);
  CHECK(rig.gpu.used(0) == 0);
  rig.allocator().set_limit(768 * MiB, 1);
  CHECK(rig.allocator().device(0).call(&Reports::memory).room == 512 * MiB);
  rig.allocator().set_limit(0, 0.25);
  CHECK_THROWS_WITH(rig.make(257 * MiB), doctest::Contains("limited to 256.00 MiB"));
  rig.allocator().set_limit(0, 1);
  CHECK_NOTHROW(rig.make(512 * MiB));
  CHECK_THROWS_AS(rig.allocator().set_fraction(0, 1.5), std::invalid_argument);
}

TEST_CASE("the largest block that it promises can be had") {
  Rig rig(gpu_of(256 * MiB));
  const Tensor hole = rig.make(33 * MiB + 512);
  rig.make(71 * MiB);
  rig.drop(hole);
  const Bytes largest = rig.allocator().device(0).call(&Reports::largest_block, kMain);
  CHECK(largest >= 180 * MiB);
  CHECK_NOTHROW(rig.make(largest));
}

TEST_CASE("the pressure callback may free and allocate, and is not believed for ever") {
  Rig rig(gpu_of(64 * MiB));
  std::vector<Tensor> held{rig.make(32 * MiB), rig.make(32 * MiB)};
  int calls = 0;
  rig.allocator().set_pressure_callback([&](Bytes size, int) {
    ++calls;
    CHECK(size == 64 * MiB);
    CHECK_THROWS_AS(rig.make(GiB), OutOfMemory);
    if (!held.empty()) {
      rig.drop(held.back());
      held.pop_back();
    }
    return 1;
  });
  rig.make(64 * MiB);
  CHECK(calls == 2);
  CHECK_THROWS_AS(rig.make(64 * MiB), OutOfMemory);
  CHECK(calls > 2);
  CHECK(calls <= 10);
}

TEST_CASE("the pressure callback goes on for as long as it frees VRAM, whoever's it is") {
  Rig rig(gpu_of(64 * MiB));
  std::vector<PageHandle> foreign(32);
  for (PageHandle& page : foreign) rig.gpu.create_page(0, 2 * MiB, &page);
  rig.allocator().set_pressure_callback([&](Bytes, int) {
    rig.gpu.release_page(0, foreign.back());
    foreign.pop_back();
    return 2 * MiB;
  });
  CHECK_NOTHROW(rig.make(64 * MiB));
}

TEST_CASE("the pressure callback goes on while it works its way down to a lowered limit") {
  Rig rig;
  std::vector<Tensor> held(40);
  for (Tensor& tensor : held) tensor = rig.make(16 * MiB);
  rig.allocator().set_limit(320 * MiB, 1);
  rig.allocator().set_pressure_callback([&](Bytes, int) {
    rig.drop(held.back());
    held.pop_back();
    return 16 * MiB;
  });
  rig.make(16 * MiB);
  CHECK(held.size() == 19);
}

TEST_CASE("a small block does without a slab if the driver refuses the page for one") {
  Rig rig;
  rig.make(2 * MiB + 512);
  rig.gpu.inject(
      [](const char* call) { return std::strcmp(call, "create_page") ? Status::kOk : Status::kOutOfMemory; });
  CHECK_NOTHROW(rig.make(512));
}

TEST_CASE("a GPU that would oversubscribe is asked again after pages were given back") {
  sim::Options options = gpu_of(GiB);
  options.oversubscribes = true;
  Rig rig(options);
  rig.drop(rig.make(900 * MiB));
  rig.allocator().empty_cache();
  PageHandle foreign{};
  rig.gpu.create_page(0, 1000 * MiB, &foreign);
  CHECK_THROWS_AS(rig.make(400 * MiB), OutOfMemory);
  rig.gpu.release_page(0, foreign);
}

TEST_CASE("VRAM that another process took since the driver was last asked is a plain shortage") {
  Rig rig(gpu_of(256 * MiB));
  rig.make(16 * MiB);
  PageHandle foreign{};
  rig.gpu.create_page(0, 220 * MiB, &foreign);
  CHECK_THROWS_AS(rig.make(64 * MiB), OutOfMemory);
  CHECK_NOTHROW(rig.make(20 * MiB));
  rig.gpu.release_page(0, foreign);
}

TEST_CASE("pages that the driver will not take back are reported, and go back later") {
  Rig rig(gpu_of(64 * MiB));
  rig.drop(rig.make(64 * MiB));
  rig.gpu.inject([](const char* call) { return std::strcmp(call, "unmap") == 0 ? Status::kUnknown : Status::kOk; });
  CHECK_THROWS_WITH_AS(rig.allocator().empty_cache(), doctest::Contains("take free pages back"), DriverError);
  CHECK_THROWS_AS(rig.make(64 * MiB), DriverError);
  rig.gpu.inject({});
  CHECK_NOTHROW(rig.make(64 * MiB));
}

TEST_CASE("a driver error is retried, and if it lasts it is reported and leaks nothing") {
  for (const char* call : {"grant_access", "reserve_addresses", "map", "create_page"}) {
    for (const Status status : {Status::kNotReady, Status::kUnknown}) {
      CAPTURE(std::string(call));
      Rig rig;
      int failures = 1'000'000;
      rig.gpu.inject(
          [&](const char* name) { return !std::strcmp(name, call) && failures-- > 0 ? status : Status::kOk; });
      CHECK_THROWS_WITH_AS(rig.make(64 * MiB), doctest::Contains("the driver could not"), DriverError);
      CHECK(rig.gpu.used(0) == 0);
      failures = 1;
      CHECK_NOTHROW(rig.make(64 * MiB));
    }
  }
}

TEST_CASE("peaks, totals and the mark are reset apart") {
  Rig rig;
  Device& device = rig.allocator().device(0);
  rig.make(1000);
  rig.drop(rig.make(10 * MiB));
  device.call(&Reports::reset_peaks);
  Counters counters = device.call(&Reports::counters);
  CHECK(counters.allocated_bytes.all.peak == 1024);
  CHECK(counters.requested_bytes.small.current == 1000);
  CHECK(counters.allocated_bytes.large.removed == 10 * MiB);
  CHECK(counters.reserved_bytes.all.current == rig.gpu.used(0));
  CHECK(counters.peak_since_mark == 10 * MiB + 1024);
  device.call(&Reports::reset_mark);
  device.call(&Reports::reset_totals);
  counters = device.call(&Reports::counters);
  CHECK(counters.peak_since_mark == 1024);
  CHECK(counters.allocated_bytes.large.removed == 0);
  CHECK(counters.events.pages_created == 0);
}

}  // namespace
}  // namespace mmgp::testing
