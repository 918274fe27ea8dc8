// Warm-ups, loans and output plans.
#include <doctest/doctest.h>

#include <random>

#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/testing/rig.h"

namespace mmgp::testing {
namespace {

constexpr PoolId kPool = PoolId::named(0, 1);

sim::Options backed() {
  sim::Options options;
  options.backed = true;
  return options;
}

// A warm-up or a capture into the pool. A capture leaves the pool a user, as a graph would.
class Pass {
 public:
  Pass(Rig& rig, StreamRef stream, bool capture) : rig_(rig), stream_(stream), capture_(capture) {
    const auto takes = [stream](StreamHandle handle) { return handle == stream.handle; };
    const auto warmup = capture ? std::nullopt : std::optional(Route::Warmup{1, stream});
    rig.allocator().device(0).open_route({kPool, takes, capture, stream.handle, warmup});
    if (capture) rig.gpu.set_capturing(0, stream.handle, true);
  }
  ~Pass() {
    if (capture_) rig_.gpu.set_capturing(0, stream_.handle, false);
    rig_.allocator().device(0).with_pools([&](Pools& pools) { capture_ ? pools.close(kPool) : pools.close_warmup(1); });
  }
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;

 private:
  Rig& rig_;
  StreamRef stream_;
  bool capture_;
};

// Its contents are dead from here on, so it is no longer the simulated GPU's owner of its bytes.
Tensor make_input(Rig& rig, Bytes size, StreamRef stream = kMain) {
  const Tensor input = rig.make(size, stream);
  rig.read(input);
  rig.gpu.unclaim(0, input.range);
  return input;
}

Serial consume(Rig& rig, const Tensor& input, StreamRef stream) {
  Device& device = rig.allocator().device(0);
  const Serial guard = device.call(&Lending::guard_input, input.range, stream).value_or(0);
  REQUIRE(guard != 0);
  device.on_input_freed(guard);
  return guard;
}

bool overlap(Rig& rig, const Tensor& one, const Tensor& other) {
  for (const Range first : rig.allocator().device(0).call(&Lending::backing, one.range)) {
    for (const Range second : rig.allocator().device(0).call(&Lending::backing, other.range)) {
      if (first.overlaps(second)) return true;
    }
  }
  return false;
}

Bytes reserved(Rig& rig) { return rig.counters().reserved_bytes.all.current; }

TEST_CASE("a capture on another stream reuses a warm-up's pages and its input, but only after the input's death") {
  Rig rig(backed());
  const StreamRef eager = rig.new_stream();
  const StreamRef captured = rig.new_stream();
  const Tensor neighbour = rig.make(3 * MiB);
  const Tensor input = make_input(rig, 41 * MiB);
  const auto run = [&](StreamRef stream) {
    const Tensor early = rig.make(10 * MiB, stream);
    CHECK_FALSE(overlap(rig, early, input));
    consume(rig, input, stream);
    const Tensor late = rig.make(41 * MiB, stream);
    CHECK(overlap(rig, late, input));
    rig.drop(early);
    rig.drop(late);
  };
  {
    const Pass warmup(rig, eager, false);
    run(eager);
    const Pass capture(rig, captured, true);
    run(captured);
  }
  CHECK(reserved(rig) == 54 * MiB);
  rig.drop(neighbour);
  rig.allocator().free(input.range.begin);
  rig.allocator().empty_cache();
  const Tensor next = rig.make(41 * MiB);
  CHECK_FALSE(overlap(rig, next, input));
  rig.drop(next);
  rig.allocator().device(0).with_pools([](Pools& pools) { pools.release(kPool); });
  rig.allocator().empty_cache();
  CHECK(reserved(rig) == 0);
}

TEST_CASE("a freed input that only a warm-up borrowed comes back in a shortage") {
  Rig rig(gpu_of(64 * MiB));
  const Tensor input = make_input(rig, 48 * MiB);
  {
    const Pass earlier_graph(rig, rig.new_stream(), true);
  }
  {
    const Pass warmup(rig, kMain, false);
    consume(rig, input, kMain);
    rig.drop(rig.make(48 * MiB));
  }
  rig.allocator().free(input.range.begin);
  rig.drop(rig.make(60 * MiB));
}

TEST_CASE("a chain that lends each block's output to the next stays level, and spares the first input") {
  for (const bool capture : {false, true}) {
    Rig rig(backed());
    const StreamRef stream = rig.new_stream();
    const Tensor input = make_input(rig, 33 * MiB, stream);
    const Pass pass(rig, stream, capture);
    Tensor value = input;
    for (int block = 0; block < 40; ++block) {
      const Tensor early = rig.make(20 * MiB, stream);
      CHECK_FALSE(overlap(rig, early, input));
      const Serial guard = consume(rig, value, stream);
      const Tensor output = make_input(rig, (30 + block % 5) * MiB, stream);
      rig.drop(early);
      CHECK(rig.allocator().device(0).call(&Lending::end_guard, guard));
      if (block > 0) rig.allocator().free(value.range.begin);
      value = output;
      rig.allocator().validate();
    }
    CHECK(reserved(rig) < (34 + 20 + 2 * 34) * MiB);  // What it takes with no loan.
    CHECK(rig.allocator().device(0).call(&Reports::count_blocks, kPool) == 1);
  }
}

TEST_CASE("an input from another branch of the capture is not lent") {
  Rig rig;
  const StreamRef origin = rig.new_stream();
  const StreamRef branch = rig.new_stream();
  const Tensor input = make_input(rig, 8 * MiB, branch);
  const Pass capture(rig, origin, true);
  rig.gpu.set_capturing(0, branch.handle, true);
  CHECK_FALSE(rig.allocator().device(0).call(&Lending::end_guard, consume(rig, input, origin)));
  rig.gpu.set_capturing(0, branch.handle, false);
}

TEST_CASE("a planned output in lent bytes is not given out while its input is alive") {
  Rig rig;
  Device& device = rig.allocator().device(0);
  const Tensor input = make_input(rig, 8 * MiB);
  const Pass warmup(rig, kMain, false);
  const Serial plan = device.call(&OutputPlans::open, kPool);
  consume(rig, input, kMain);
  const Tensor output = rig.make(8 * MiB);
  device.call(&OutputPlans::bind, plan, output.range.begin);
  device.call(&OutputPlans::follow, plan);
  const Pass capture(rig, kMain, true);
  CHECK_FALSE(overlap(rig, rig.make(8 * MiB), input));
  CHECK_FALSE(device.call(&OutputPlans::finish, plan));
  device.close_plan(plan);
}

TEST_CASE("random warm-ups with loans of loans keep their bytes, whichever driver calls fail") {
  for (std::uint64_t seed = 0; seed < 16; ++seed) {
    CAPTURE(seed);
    Rig rig(backed());
    std::mt19937_64 random(seed);
    const std::vector<StreamRef> streams{kMain, rig.new_stream(), rig.new_stream()};
    Device& device = rig.allocator().device(0);
    rig.gpu.inject([seed, faults = random](const char*) mutable {
      return seed % 2 == 1 && faults() % 40 == 0 ? Status::kUnknown : Status::kOk;
    });
    std::vector<Tensor> live;
    std::vector<Tensor> consumed;
    std::vector<Serial> guards;
    std::optional<Pass> pass;
    StreamRef stream = kMain;
    int loans = 0;
    const auto take = [&](auto& from) {
      std::swap(from[random() % from.size()], from.back());
      const auto last = from.back();
      from.pop_back();
      return last;
    };
    for (int step = 0; step < 300; ++step) {
      const std::uint64_t choice = random() % 20;
      try {
        if (choice < 7) {
          live.push_back(rig.make(kAlignment * (1 + random() % 40'000), choice < 2 ? streams[random() % 3] : stream));
        } else if (choice < 11 && !live.empty()) {
          rig.drop(take(live));
        } else if (choice < 14 && !live.empty() && live.back().range.size() > kLargestSmallBlock) {
          consumed.push_back(live.back());
          live.pop_back();
          rig.read(consumed.back());
          rig.gpu.unclaim(0, consumed.back().range);
          guards.push_back(consume(rig, consumed.back(), stream));
        } else if (choice < 15 && !guards.empty()) {
          loans += device.call(&Lending::end_guard, take(guards)) ? 1 : 0;
        } else if (choice < 17 && !consumed.empty()) {
          rig.allocator().free(take(consumed).range.begin);
        } else if (choice < 18) {
          rig.allocator().empty_cache();
        } else {
          pass.reset();
          pass.emplace(rig, stream = streams[random() % 3], false);
        }
      } catch (const DriverError&) {
        CHECK(seed % 2 == 1);
      }
      device.call(&Reports::validate);
    }
    rig.gpu.inject({});
    pass.reset();
    for (const Tensor& each : live) rig.drop(each);
    for (const Tensor& each : consumed) rig.allocator().free(each.range.begin);
    rig.allocator().empty_cache();
    CHECK(loans > 0);
    CHECK(reserved(rig) == 0);
  }
}

}  // namespace
}  // namespace mmgp::testing
