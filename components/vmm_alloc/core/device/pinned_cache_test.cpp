// The pinned RAM behind PyTorch's pinned tensors.
#include "components/vmm_alloc/core/device/pinned_cache.h"

#include <doctest/doctest.h>

#include <random>
#include <thread>

#include "components/vmm_alloc/testing/rig.h"

namespace mmgp::testing {
namespace {

struct Cache {
  explicit Cache(const sim::Options& options = {}) : rig(options) {}

  Address make(Bytes size) { return cache.allocate(size, 0); }
  Bytes held() const { return rig.gpu.used(sim::Memory::kRam); }
  // Queues a kernel that stands for a copy from the block.
  void copy(Address block, StreamRef stream) {
    rig.gpu.launch(0, stream.handle, Range::of(block, 512), raw(block));
    CHECK(cache.record_stream(block + 100, stream));
  }

  Rig rig;
  PinnedCache cache{rig.allocator()};
};

TEST_CASE("pinned blocks take at most 2% more than their sizes") {
  for (const Bytes size : {3000 * KiB + 1, 600 * KiB + 1, 33 * KiB + 1}) {
    Cache pinned;
    const Bytes count = 100 * MiB / size;
    for (Bytes made = 0; made < count; ++made) pinned.make(size);
    CHECK(pinned.held() < count * size * 103 / 100);
    CHECK((size < 256 * KiB || pinned.held() < count * size * 102 / 100));
  }
}

TEST_CASE_FIXTURE(Cache, "a block is not used again before its copies have run") {
  for (const bool permanent : {true, false}) {
    const StreamRef stream = rig.new_stream(0, permanent);
    const Address first = make(2 * MiB);
    copy(first, stream);
    cache.free(first);
    CHECK(make(2 * MiB) != first);
    rig.gpu.finish_stream(0, stream.handle);
    rig.gpu.destroy_stream(0, stream.handle);
    CHECK(make(2 * MiB) == first);
  }
  CHECK_FALSE(cache.record_stream(Address{4096}, kMain));
}

TEST_CASE_FIXTURE(Cache, "during a capture no stream is touched, and nothing goes back") {
  StreamRef stream = rig.new_stream();
  SUBCASE("on a stream of PyTorch's") {}
  SUBCASE("on an external one") { stream.permanent = false; }
  const Address block = make(2 * MiB);
  cache.free(make(3 * MiB));
  rig.allocator().device(0).open_route({PoolId::named(1, 0), [](StreamHandle) { return false; }});
  copy(block, stream);
  rig.gpu.set_capturing(0, stream.handle, true);
  cache.free(block);
  cache.empty();
  cache.release();
  CHECK(held() == 5 * MiB);
  rig.gpu.set_capturing(0, stream.handle, false);
  rig.allocator().device(0).with_pools([](Pools& pools) { pools.close(PoolId::named(1, 0)); });
  cache.empty();
  CHECK(held() == 0);
}

TEST_CASE_FIXTURE(Cache, "sizes that keep growing pin seldom, and hold a bounded cache") {
  for (Bytes size = 8 * MiB; size < 64 * MiB; size += 100 * KiB) cache.free(make(size));
  cache.with_stats([](const PinnedHeap::Stats& stats) {
    CHECK(stats.chunks.added <= 12);
    CHECK(stats.held.peak <= 3 * 64 * MiB);
  });
}

TEST_CASE("the cache goes back when RAM is short, and only then") {
  sim::Options options;
  options.ram = 4 * GiB + 256 * MiB;
  Cache pinned(options);
  pinned.cache.free(pinned.make(100 * MiB));
  for (int look = 0; look < 2; ++look) pinned.cache.release_if_ram_is_short();
  CHECK(pinned.held() == 100 * MiB);
  PageHandle others{};
  REQUIRE(pinned.rig.gpu.create_ram_page(0, 200 * MiB, &others) == Status::kOk);
  pinned.cache.release_if_ram_is_short();
  CHECK(pinned.held() == 200 * MiB);
  CHECK_THROWS_AS(pinned.make(100 * MiB), RamShort);
  pinned.rig.gpu.release_page(0, others);
}

TEST_CASE("the cache makes way for a spill, and is outside the cap") {
  sim::Options options = gpu_of(64 * MiB);
  options.ram = 4 * GiB + 150 * MiB;
  Cache pinned(options);
  pinned.rig.allocator().ram().set_cap(100 * MiB);
  pinned.rig.allocator().set_spill(Spill::kShortfall);
  pinned.cache.free(pinned.make(120 * MiB));
  CHECK_NOTHROW(pinned.rig.make(128 * MiB));
}

TEST_CASE_FIXTURE(Cache, "one block that is a little larger than a cached one takes only its size") {
  cache.free(make(40 * MiB));
  make(44 * MiB);
  cache.empty();
  CHECK(held() == 44 * MiB);
}

TEST_CASE_FIXTURE(Cache, "a block does not keep a much larger one's chunk") {
  cache.free(make(400 * MiB));
  make(99 * MiB);
  cache.empty();
  CHECK(held() == 99 * MiB);

  cache.free(make(400 * MiB));
  const Address large = make(101 * MiB);
  make(MiB);
  cache.free(large);
  cache.empty();
  CHECK(held() < 110 * MiB);
}

TEST_CASE_FIXTURE(Cache, "with no device, only the cache is searched") {
  CHECK(cache.allocate(2 * MiB, -1) == Address{});
  CHECK(held() == 0);
  const Address block = make(2 * MiB);
  cache.free(block);
  CHECK(cache.allocate(2 * MiB, -1) == block);
}

TEST_CASE_FIXTURE(Cache, "after an emptying, an earlier peak does not raise the cache's bound") {
  cache.free(make(400 * MiB));
  cache.empty();
  for (Bytes size = 8 * MiB; size <= 64 * MiB; size += MiB) {
    cache.free(make(size));
    CHECK(held() <= 2 * size + 64 * MiB);
  }
}

TEST_CASE_FIXTURE(Cache, "without caching, pinned RAM goes back after its last copy, though RAM is not short") {
  const Address kept = make(3 * MiB);
  cache.free(make(5 * MiB));
  cache.set_caching(false);
  CHECK(held() == 3 * MiB);
  const StreamRef stream = rig.new_stream();
  copy(kept, stream);
  cache.free(kept);
  cache.release_if_ram_is_short();
  CHECK(held() == 3 * MiB);
  rig.gpu.finish_stream(0, stream.handle);
  cache.release_if_ram_is_short();
  CHECK(held() == 0);
}

TEST_CASE_FIXTURE(Cache, "batches of very different sizes seldom pin") {
  std::mt19937_64 random(0);
  std::deque<Address> in_flight;
  for (int batch = 0; batch < 2000; ++batch) {
    in_flight.push_back(make((MiB << random() % 6) + random() % (4 * MiB)));
    if (in_flight.size() <= 3) continue;
    cache.free(in_flight.front());
    in_flight.pop_front();
  }
  cache.with_stats([](const PinnedHeap::Stats& stats) { CHECK(stats.chunks.added <= 20); });
}

TEST_CASE_FIXTURE(Cache, "threads never get the same pinned bytes") {
  std::atomic<int> wrong{0};
  const auto work = [&](unsigned char mark) {
    std::mt19937_64 random(mark);
    const StreamRef stream = rig.new_stream();
    std::deque<Range> live;
    const auto ends = [](Range block) { return std::array{block.begin, block.end - 1}; };
    for (int step = 0; step < 300; ++step) {
      const Bytes size = 1 + random() % (KiB << random() % 11);
      for (const Address at : ends(live.emplace_back(Range::of(make(size), size))))
        *reinterpret_cast<unsigned char*>(raw(at)) = mark;
      if (step % 3 == 0) cache.record_stream(live.back().begin, stream);
      if (step % 50 == 0) cache.release();
      if (live.size() < 8) continue;
      for (const Address at : ends(live.front())) wrong += *reinterpret_cast<unsigned char*>(raw(at)) != mark;
      cache.free(live.front().begin);
      live.pop_front();
    }
  };
  std::thread other(work, 1);
  work(2);
  other.join();
  CHECK(wrong == 0);
}

}  // namespace
}  // namespace mmgp::testing
