// Where blocks go, and what that costs.
#include <doctest/doctest.h>

#include <algorithm>
#include <random>

#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/testing/rig.h"

namespace mmgp::testing {
namespace {

// Fills the GPU with `count` blocks and frees every other one.
void leave_holes(Rig& rig, Bytes block, std::size_t count) {
  std::vector<Tensor> tensors(count);
  for (Tensor& tensor : tensors) tensor = rig.make(block);
  for (std::size_t i = 0; i < count; i += 2) rig.drop(tensors[i]);
}

TEST_CASE("holes of whole pages serve their sum with no more VRAM") {
  for (const Bytes block : {16 * MiB, 64 * MiB, 512 * MiB}) {
    Rig rig(gpu_of(80 * GiB));
    rig.allocator().set_limit(32 * block, 1);
    leave_holes(rig, block, 32);
    rig.make(16 * block);
    CHECK(rig.gpu.used(0) == 32 * block);
    CHECK(rig.counters().events.synchronizations == 0);
  }
}

TEST_CASE("ragged holes lose at most two pages for each survivor") {
  constexpr Bytes kBlock = 137 * MiB + 1536;
  constexpr Bytes kPage = Policy::kOrdinaryPage;
  Rig rig;
  rig.allocator().set_limit(16 * kBlock + 8 * (2 * kPage), 1);
  leave_holes(rig, kBlock, 16);
  CHECK_NOTHROW(rig.make(8 * kBlock));
}

TEST_CASE("a huge size is served again after small long-lived blocks moved into its place") {
  Rig rig(gpu_of(4 * GiB + 64 * MiB));
  rig.drop(rig.make(4 * GiB));
  for (int i = 0; i < 20; ++i) {
    rig.make(100 * KiB);
    rig.make(MiB + 512);
  }
  CHECK_NOTHROW(rig.make(4 * GiB));
}

TEST_CASE("a view is reused, and holds the same bytes as its pages") {
  sim::Options options = gpu_of(128 * MiB);
  options.backed = true;
  Rig rig(options);
  leave_holes(rig, 8 * MiB, 16);
  const Tensor first = rig.make(60 * MiB);
  rig.drop(first);
  rig.drop(rig.make(8 * MiB));
  const std::uint64_t calls = rig.gpu.usage().calls;
  const Tensor second = rig.make(50 * MiB);
  CHECK(first.range.contains(second.range));
  CHECK(rig.gpu.usage().calls == calls);
  rig.drop(second);
}

TEST_CASE("small blocks share a slab") {
  Rig rig;
  for (int i = 0; i < 1000; ++i) rig.make(2000);
  CHECK(rig.gpu.used(0) == kSlabSize);
  CHECK(rig.counters().small_cached == kSlabSize - Bytes{1000} * 2048);
}

// One pass of a job whose sizes and order follow from the seed.
void run_pass(Rig& rig, std::uint64_t seed, const std::vector<StreamRef>& streams = {kMain},
              bool streams_keep_up = false) {
  std::mt19937_64 random(seed);
  std::vector<Tensor> live;
  for (int i = 0; i < 120; ++i) {
    const Bytes size = 1 + random() % (Bytes{64} * KiB << random() % 12);
    live.push_back(rig.make(size, streams[random() % streams.size()]));
    while (random() % 24 < live.size()) {
      std::swap(live[random() % live.size()], live.back());
      rig.drop(live.back());
      live.pop_back();
    }
    if (!streams_keep_up) continue;
    for (const StreamRef stream : streams) rig.gpu.finish_stream(0, stream.handle);
  }
  for (const Tensor& tensor : live) rig.drop(tensor);
  for (const StreamRef stream : streams) rig.gpu.finish_stream(0, stream.handle);
}

TEST_CASE("a loop makes no driver call after its third pass") {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    CAPTURE(seed);
    Rig rig;
    rig.make(seed * 7 * MiB + 1);
    for (int pass = 0; pass < 3; ++pass) run_pass(rig, seed);
    const std::uint64_t calls = rig.gpu.usage().calls;
    for (int pass = 0; pass < 5; ++pass) run_pass(rig, seed);
    CHECK(rig.gpu.usage().calls == calls);
  }
}

TEST_CASE("a loop on two streams makes no driver call after its third pass") {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    CAPTURE(seed);
    Rig rig;
    const std::vector<StreamRef> streams{kMain, rig.new_stream()};
    const auto run_passes = [&](int count) {
      for (int pass = 0; pass < count; ++pass) run_pass(rig, seed, streams, true);
      return rig.gpu.usage().calls;
    };
    const std::uint64_t settled = run_passes(3);
    CHECK(run_passes(5) == settled);
  }
}

TEST_CASE("hundreds of live blocks leave tiny runs that never make a request fail") {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    Rig rig(gpu_of(80 * GiB));
    std::mt19937_64 random(seed);
    std::vector<Tensor> live;
    for (int step = 0; step < 2000; ++step) {
      live.push_back(rig.make(MiB + random() % (2 * MiB << random() % 5)));
      if (random() % 100 < 75) {
        std::swap(live[random() % live.size()], live.back());
        rig.drop(live.back());
        live.pop_back();
      }
      rig.gpu.finish_stream(0, kDefaultStream);
    }
    CHECK(rig.counters().blocks.all.current == live.size());
  }
}

TEST_CASE("views that no event can confirm are dropped after one wait, before they pile up") {
  sim::Options options = gpu_of(600 * MiB);
  options.device_events = false;
  Rig rig(options);
  const StreamRef foreign = rig.new_stream(0, false);
  std::mt19937_64 random(0);
  std::vector<Address> live(256);
  for (Address& block : live) block = rig.allocator().allocate(2 * MiB, foreign).address;
  std::size_t most_mappings = 0;
  for (int step = 0; step < 600; ++step) {
    std::shuffle(live.begin(), live.end(), random);
    for (std::size_t i = 0; i < 100; ++i) rig.allocator().free(live[i]);
    rig.drop(rig.make(200 * MiB, foreign));
    for (std::size_t i = 0; i < 100; ++i) live[i] = rig.allocator().allocate(2 * MiB, foreign).address;
    most_mappings = std::max(most_mappings, rig.gpu.usage().mappings);
  }
  CHECK(rig.counters().events.synchronizations == 1);
  CHECK(most_mappings < 5 * Policy::mappings_kept(256));
}

TEST_CASE("a thousand runs with varying shapes level off") {
  Rig rig;
  std::vector<StreamRef> streams{kMain};
  SUBCASE("on one stream") {}
  SUBCASE("on two") { streams.push_back(rig.new_stream()); }
  struct Peaks {
    Bytes reserved = 0, address_space = 0;
    std::size_t mappings = 0, handles = 0;
  };
  std::array<Peaks, 2> halves;
  for (std::uint64_t run = 0; run < 1000; ++run) {
    run_pass(rig, run % 250, streams);
    Peaks& peaks = halves[run / 500];
    const sim::Usage usage = rig.gpu.usage();
    peaks = {std::max(peaks.reserved, rig.gpu.used(0)), std::max(peaks.address_space, usage.address_space),
             std::max(peaks.mappings, usage.mappings), std::max(peaks.handles, usage.pages + usage.events)};
  }
  CHECK(halves[1].reserved <= halves[0].reserved * 105 / 100);
  CHECK(halves[1].handles <= halves[0].handles * 110 / 100);
  CHECK(halves[1].mappings <= halves[0].mappings * 110 / 100);
  CHECK(halves[1].address_space == halves[0].address_space);
}

TEST_CASE("memory follows a cache that grows token by token, and few tokens map pages") {
  constexpr Bytes kPerToken = 16 * KiB;
  constexpr Bytes kTokens = 2000;
  Rig rig;
  rig.make(2 * GiB);
  std::vector<Tensor> cache(32);
  for (Tensor& layer : cache) layer = rig.make(100 * kPerToken);
  for (Bytes length = 101; length <= 100 + kTokens; ++length) {
    for (Tensor& layer : cache) rig.drop(std::exchange(layer, rig.make(length * kPerToken)));
    rig.gpu.finish_stream(0, kDefaultStream);
    if (rig.gpu.used(0) > rig.counters().allocated_bytes.all.peak * 106 / 100) FAIL("it holds too much at ", length);
  }
  CHECK(rig.counters().mappings_made < kTokens * cache.size() / 10);
}

TEST_CASE("empty_cache gives back every whole free page, also from under a view in use") {
  Rig rig(gpu_of(128 * MiB));
  leave_holes(rig, 8 * MiB, 16);
  rig.drop(rig.make(64 * MiB));
  const Tensor in_view = rig.make(16 * MiB);
  rig.allocator().empty_cache();
  CHECK(rig.gpu.used(0) == 80 * MiB);
  rig.drop(in_view);
  rig.allocator().empty_cache();
  CHECK(rig.gpu.used(0) == 64 * MiB);
  CHECK(rig.counters().views == 0);
}

}  // namespace
}  // namespace mmgp::testing
