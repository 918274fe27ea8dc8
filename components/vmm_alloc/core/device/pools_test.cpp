// Pools: for graphs, for users, and for plain allocations.
#include <doctest/doctest.h>

#include <random>
#include <thread>

#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/testing/random_job.h"

namespace mmgp::testing {
namespace {

constexpr PoolId kPool = PoolId::named(0, 1);

template <class Action>
void with_pools(Rig& rig, Action action) {
  rig.allocator().device(0).with_pools(action);
}

// Routes these streams to a pool while it lives, and leaves the pool one more user.
class Scope {
 public:
  Scope(Rig& rig, PoolId pool, const std::vector<StreamRef>& streams, bool capture)
      : rig_(rig), pool_(pool), captured_(capture ? streams : std::vector<StreamRef>{}) {
    const auto takes = [streams](StreamHandle handle) {
      return std::any_of(streams.begin(), streams.end(), [&](StreamRef each) { return each.handle == handle; });
    };
    rig.allocator().device(0).open_route({pool, takes, capture});
    for (const StreamRef stream : captured_) rig.gpu.set_capturing(0, stream.handle, true);
  }
  ~Scope() {
    for (const StreamRef stream : captured_) rig_.gpu.set_capturing(0, stream.handle, false);
    with_pools(rig_, [&](Pools& pools) { pools.close(pool_); });
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  Rig& rig_;
  PoolId pool_;
  std::vector<StreamRef> captured_;
};

void release(Rig& rig, PoolId pool) {
  with_pools(rig, [&](Pools& pools) { pools.release(pool); });
}

// Its memory is the simulated driver's. It asks for the counters, and so would deadlock under the device's lock.
std::shared_ptr<SegmentSource> source_of(Rig& rig) {
  const auto allocate = [&rig](Bytes size, StreamHandle) {
    Address address{};
    rig.counters();
    return rig.gpu.allocate_plain(0, size, &address) == Status::kOk ? address : Address{};
  };
  const auto free = [&rig](Address address) {
    rig.counters();
    rig.gpu.free_plain(0, address);
  };
  return std::make_shared<SegmentSource>(SegmentSource{allocate, free});
}

void check_pieces_tile_what_is_reserved(Rig& rig) {
  Bytes total = 0;
  Address end{};
  for (const BlockInfo& piece : rig.allocator().device(0).call(&Reports::all_blocks)) {
    if (piece.range.begin < end) FAIL("two pieces overlap");
    end = piece.range.end;
    total += piece.range.size();
  }
  CHECK(total == rig.counters().reserved_bytes.all.current);
}

TEST_CASE("a graph's addresses stay its own while other memory is shuffled, and come back after its last replay") {
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    CAPTURE(seed);
    Rig rig(gpu_of(400 * MiB));
    RandomJob eager(rig, 1, 24 * MiB, seed);
    const std::vector<StreamRef> streams{rig.new_stream(), rig.new_stream()};
    std::mt19937_64 random(seed);
    std::vector<Range> used;
    {
      const Scope capture(rig, kPool, streams, true);
      std::vector<Tensor> live;
      for (int step = 0; step < 80; ++step) {
        live.push_back(rig.make(1 + random() % (8 * MiB), streams[random() % 2]));
        used.push_back(live.back().range);
        if (step % 20 == 0) rig.allocator().record_stream(live.back().range.begin, streams[1]);
        if (live.size() < 6) continue;
        std::swap(live[random() % live.size()], live.back());
        rig.drop(live.back());
        live.pop_back();
        rig.allocator().empty_cache();
      }
      for (const Tensor& tensor : live) rig.drop(tensor);
    }
    CHECK(rig.counters().views > 0);
    const StreamRef replayer = rig.new_stream();
    for (int step = 0; step < 600; ++step) {
      eager.step();
      rig.allocator().validate();
      if (step % 50 != 49) continue;
      for (const Range range : used) rig.gpu.launch(0, replayer.handle, range, ~std::uint64_t{0});
      check_pieces_tile_what_is_reserved(rig);
    }
    eager.drop_all();
    release(rig, kPool);
    rig.allocator().empty_cache();
    CHECK(rig.gpu.used(0) == 0);
    CHECK(rig.counters().pools == 0);
  }
}

TEST_CASE("while a capture may be under way, no stream is asked and nothing is waited for") {
  Rig rig(gpu_of(64 * MiB));
  const StreamRef side = rig.new_stream();
  rig.drop(rig.make(48 * MiB, side));
  const Tensor shared = rig.make(MiB);
  rig.share(shared, side);
  const Scope capture(rig, kPool, {rig.new_stream()}, true);
  std::string calls;
  rig.gpu.inject([&](const char* call) {
    calls += call;
    return Status::kOk;
  });
  rig.drop(shared);
  CHECK_THROWS_AS(rig.make(48 * MiB), OutOfMemory);
  rig.gpu.inject({});
  for (const char* call : {"query", "event", "synchronize"}) CHECK(calls.find(call) == std::string::npos);
}

TEST_CASE("the route of a failed capture, left open, stops holding the device up") {
  Rig rig(gpu_of(64 * MiB));
  const StreamRef origin = rig.new_stream();
  rig.drop(rig.make(32 * MiB));
  with_pools(rig, [&](Pools& pools) { pools.open({kPool, [](StreamHandle) { return false; }, true, origin.handle}); });
  rig.gpu.set_capturing(0, origin.handle, true);
  rig.allocator().empty_cache();
  CHECK(rig.gpu.used(0) == 32 * MiB);
  rig.gpu.set_capturing(0, origin.handle, false);
  rig.allocator().empty_cache();
  CHECK(rig.gpu.used(0) == 0);
}

TEST_CASE("a pool that is revived waits for its last graph") {
  Rig rig;
  const StreamRef stream = rig.new_stream();
  Range used;
  {
    const Scope capture(rig, kPool, {stream}, true);
    const Tensor tensor = rig.make(4 * MiB, stream);
    used = tensor.range;
    rig.drop(tensor);
  }
  rig.gpu.launch(0, kDefaultStream, used, ~std::uint64_t{0});
  release(rig, kPool);
  const Scope scope(rig, kPool, {stream}, false);
  CHECK(rig.make(4 * MiB, stream).range == used);
}

TEST_CASE("a shortage moves pages from the main pool to a private one, and from a dead one back") {
  Rig rig(gpu_of(64 * MiB));
  rig.drop(rig.make(64 * MiB));
  {
    const Scope scope(rig, kPool, {kMain}, false);
    rig.drop(rig.make(64 * MiB));
  }
  CHECK_THROWS_AS(rig.make(2 * MiB), OutOfMemory);
  release(rig, kPool);
  CHECK_NOTHROW(rig.make(64 * MiB));
}

TEST_CASE("a dead pool keeps only the pages of its live blocks") {
  Rig rig;
  Tensor output;
  {
    const Scope capture(rig, kPool, {kMain}, true);
    output = rig.make(16 * MiB);
    rig.drop(rig.make(64 * MiB));
  }
  release(rig, kPool);
  CHECK_THROWS_AS(release(rig, kPool), std::invalid_argument);
  rig.allocator().empty_cache(kPool);
  CHECK(rig.gpu.used(0) == 16 * MiB);
  rig.drop(output);
}

TEST_CASE("a block can be put back at its old address, in a view or a slab too, if that is free") {
  Rig rig;
  Device& device = rig.allocator().device(0);
  std::vector<std::pair<Tensor, PoolId>> earlier;
  {
    const Scope capture(rig, kPool, {kMain}, true);
    const Tensor hole = rig.make(16 * MiB);
    rig.make(16 * MiB);
    rig.drop(hole);
    earlier = {{rig.make(32 * MiB), kPool}, {rig.make(1000), kPool}};
    CHECK(rig.counters().views == 1);
  }
  rig.make(512);
  earlier.emplace_back(rig.make(1000), kMainPool);
  for (const auto& entry : earlier) {
    const Range range = entry.first.range;
    CHECK_THROWS_AS(device.allocate_at(range.begin, 512, kMain, entry.second), std::invalid_argument);
    rig.share(entry.first, rig.new_stream());
    rig.drop(entry.first);
    CHECK(device.allocate_at(range.begin, range.size(), kMain, entry.second).address == range.begin);
  }
}

TEST_CASE("a user's allocator gets whole segments back, and is called with no lock held") {
  Rig rig(gpu_of(64 * MiB));
  bool splits = true;
  SUBCASE("split") {}
  SUBCASE("not split") { splits = false; }
  with_pools(rig, [&](Pools& pools) {
    pools.retain(kPool, source_of(rig));
    if (!splits) pools.forbid_splitting(kPool);
  });
  rig.drop(rig.make(64 * MiB));
  {
    const Scope scope(rig, kPool, {kMain}, false);
    const std::array<Tensor, 3> tensors{rig.make(1000), rig.make(1000), rig.make(40 * MiB)};
    CHECK(rig.gpu.used(0) == (splits ? 42 : 44) * MiB);
    CHECK_THROWS_AS(rig.make(40 * MiB), OutOfMemory);
    check_pieces_tile_what_is_reserved(rig);
    rig.allocator().validate();
    for (const Tensor& tensor : tensors) rig.drop(tensor);
  }
  release(rig, kPool);
  release(rig, kPool);
  CHECK_NOTHROW(rig.make(64 * MiB));
}

TEST_CASE("a pool lends in a shortage if it was told to, unless a graph uses it") {
  for (const bool captured : {false, true}) {
    Rig rig(gpu_of(64 * MiB));
    {
      const Scope scope(rig, kPool, {kMain}, captured);
      rig.drop(rig.make(64 * MiB));
    }
    with_pools(rig, [](Pools& pools) { pools.at(kPool).is_fallback = true; });
    if (captured) {
      CHECK_THROWS_AS(rig.make(32 * MiB), OutOfMemory);
    } else {
      CHECK_NOTHROW(rig.make(32 * MiB));
    }
  }
}

TEST_CASE("plain blocks count against the limit, and survive a failed free") {
  Rig rig;
  rig.allocator().set_limit(64 * MiB, 1);
  const AllocResult receipt = rig.allocator().allocate(48 * MiB, kMain, {true});
  CHECK_FALSE(rig.allocator().device(0).covers(receipt.address));
  CHECK_THROWS_AS(rig.allocator().allocate(48 * MiB, kMain, {true}), OutOfMemory);
  rig.gpu.launch(0, kDefaultStream, Range::of(receipt.address, receipt.size), 0);
  CHECK(rig.allocator().free(receipt.address).plain);
  rig.gpu.inject([](const char* call) { return std::string(call) == "free_plain" ? Status::kUnknown : Status::kOk; });
  CHECK_THROWS_AS(rig.allocator().empty_cache(), DriverError);
  rig.gpu.inject({});
  CHECK_NOTHROW(rig.make(64 * MiB));
}

TEST_CASE("threads make and drop pools beside a random job") {
  Rig rig(gpu_of(256 * MiB));
  std::atomic<int> served{0};
  const auto work = [&](std::uint64_t thread) {
    const StreamRef stream = rig.new_stream();
    for (std::uint64_t round = 0; round < 60; ++round) {
      const PoolId id = PoolId::named(thread, round);
      with_pools(rig, [&](Pools& pools) { pools.retain(id, round % 2 == 0 ? source_of(rig) : nullptr); });
      try {
        const Scope scope(rig, id, {stream}, false);
        for (const Bytes size : {3 * MiB, 512 * KiB, 9 * MiB}) rig.drop(rig.make(size, stream));
        ++served;
      } catch (const OutOfMemory&) {
        rig.allocator().empty_cache();
      }
      release(rig, id);
      release(rig, id);
    }
  };
  std::array<std::thread, 2> threads{std::thread(work, 1), std::thread(work, 2)};
  RandomJob job(rig, 1, 8 * MiB, 0);
  for (int step = 0; step < 600; ++step) job.step();
  job.drop_all();
  for (std::thread& thread : threads) thread.join();
  rig.allocator().empty_cache();
  CHECK(served.load() > 0);
  CHECK(rig.gpu.used(0) == 0);
}

}  // namespace
}  // namespace mmgp::testing
