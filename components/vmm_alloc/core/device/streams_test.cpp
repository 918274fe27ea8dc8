// How bytes pass between streams and devices.
#include <doctest/doctest.h>

#include <random>

#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/testing/rig.h"

namespace mmgp::testing {
namespace {

TEST_CASE("a plain free makes no driver call") {
  Rig rig;
  const Tensor tensor = rig.make(8 * MiB, rig.new_stream());
  const std::uint64_t calls = rig.gpu.usage().calls;
  rig.drop(tensor);
  CHECK(rig.gpu.usage().calls == calls);
}

TEST_CASE("an idle stream's free pages are taken before new ones") {
  Rig rig;
  const StreamRef side = rig.new_stream();
  rig.drop(rig.make(64 * MiB, side));
  rig.gpu.finish_stream(0, side.handle);
  rig.make(64 * MiB);
  CHECK(rig.gpu.used(0) == 64 * MiB);
}

TEST_CASE("a busy stream's free pages are waited for, and only when VRAM is short") {
  Rig rig(gpu_of(128 * MiB));
  const StreamRef side = rig.new_stream();
  rig.drop(rig.make(64 * MiB, side));
  rig.make(64 * MiB);
  CHECK(rig.counters().events.recoveries == 0);
  rig.make(64 * MiB);
  CHECK(rig.counters().events.recoveries == 1);
  CHECK(rig.counters().events.synchronizations == 1);
}

TEST_CASE("what a shortage takes from another stream may first be written by a third") {
  for (const bool is_recorded : {false, true}) {
    Rig rig(gpu_of(64 * MiB));
    const StreamRef reader = rig.new_stream();
    const Tensor tensor = rig.make(64 * MiB, is_recorded ? kMain : reader);
    if (is_recorded) rig.share(tensor, reader);
    rig.drop(tensor);
    rig.make_for(rig.new_stream(), 64 * MiB, kMain);
    CHECK(rig.gpu.violations().empty());
  }
}

TEST_CASE("where other libraries capture, only a shortage passes bytes between streams") {
  Rig rig(gpu_of(128 * MiB));
  rig.allocator().expect_hidden_captures();
  const StreamRef hidden = rig.new_stream();
  rig.drop(rig.make(64 * MiB, rig.new_stream()));
  rig.gpu.synchronize(0);
  rig.gpu.set_capturing(0, hidden.handle, true);
  rig.make(64 * MiB);
  rig.gpu.set_capturing(0, hidden.handle, false);
  CHECK(rig.gpu.violations().empty());
  CHECK_NOTHROW(rig.make(64 * MiB));
}

TEST_CASE("bytes that an unknown stream still reads do not pass to a third, on any driver, with room or without") {
  for (const bool device_events : {true, false}) {
    for (const Bytes vram : {64 * MiB, 256 * MiB}) {
      sim::Options options = gpu_of(vram);
      options.device_events = device_events;
      options.backed = true;
      Rig rig(options);
      const StreamRef producer = rig.new_stream();
      rig.drop_and_wait_later(rig.make(64 * MiB, producer), rig.new_stream());
      rig.gpu.finish_stream(0, producer.handle);
      rig.make(64 * MiB);
      rig.gpu.finish_stream(0, kDefaultStream);
      CHECK(rig.gpu.violations().empty());
      CHECK(rig.gpu.used(0) == std::min(vram, 128 * MiB));
      CHECK(rig.counters().events.synchronizations == (vram == 64 * MiB ? 1 : 0));
    }
  }
}

TEST_CASE("a view is not unmapped while an unknown stream still reads it") {
  Rig rig(gpu_of(600 * MiB));
  std::mt19937_64 random(0);
  std::vector<Address> live(256);
  for (Address& block : live) block = rig.allocator().allocate(2 * MiB, kMain).address;
  const StreamRef reader = rig.new_stream();
  for (int step = 0; step < 200; ++step) {
    std::shuffle(live.begin(), live.end(), random);
    for (std::size_t i = 0; i < 100; ++i) rig.allocator().free(live[i]);
    const AllocResult block = rig.allocator().allocate(200 * MiB, kMain);
    rig.gpu.launch(0, reader.handle, Range::of(block.address, block.size), 0);
    rig.allocator().free(block.address);
    for (std::size_t i = 0; i < 100; ++i) live[i] = rig.allocator().allocate(2 * MiB, kMain).address;
  }
  CHECK(rig.counters().retired_views > 0);
  CHECK(rig.gpu.violations().empty());
}

// Streams that each serve requests of seven sizes, with their steps interleaved at random, as threads would.
class Server {
 public:
  Server(Rig& rig, std::size_t streams, std::uint64_t seed) : rig_(rig), random_(seed) {
    while (workers_.size() < streams) workers_.push_back({rig.new_stream(), {}, {}, 0, 0});
  }

  void serve(std::size_t requests) {
    for (std::size_t steps = 0; steps < 4 * requests; ++steps) step(workers_[random_() % workers_.size()]);
  }

 private:
  struct Worker {
    StreamRef stream;
    std::optional<Tensor> input, latest;
    Bytes rows;
    int stage;
  };

  void replace(std::optional<Tensor>& tensor, Bytes size, StreamRef stream) {
    if (const auto old = std::exchange(tensor, rig_.make(size, stream))) rig_.drop(*old);
  }

  void step(Worker& worker) {
    constexpr std::array<Bytes, 7> kRows{600, 900, 1300, 1700, 2200, 2900, 3600};
    const int stage = worker.stage++ % 4;
    if (stage == 0) {
      worker.rows = kRows[random_() % kRows.size()];
      return replace(worker.input, worker.rows * 2 * KiB, worker.stream);
    }
    replace(worker.latest, worker.rows * (stage < 3 ? 16 : 2) * KiB, worker.stream);
    if (stage < 3) return;
    rig_.drop(*std::exchange(worker.latest, std::nullopt));  // NOLINT(bugprone-unchecked-optional-access)
    rig_.gpu.finish_stream(0, worker.stream.handle);
  }

  Rig& rig_;
  std::mt19937_64 random_;
  std::vector<Worker> workers_;
};

TEST_CASE("busy streams keep their pages while there is room, and settle") {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    CAPTURE(seed);
    Rig rig;
    const std::size_t streams = 2 + seed;
    Server server(rig, streams, seed);
    server.serve(600 * streams);
    const std::uint64_t calls = rig.gpu.usage().calls;
    server.serve(300 * streams);
    CHECK(rig.gpu.usage().calls <= calls + 8);  // A rare order of sizes may still cost one new page.
    // One stream's own peak is 120 MiB, and a caching allocator holds about 230 for it.
    CHECK(rig.gpu.used(0) <= streams * 230 * MiB);

    // A new phase gets what they have left.
    const Bytes held = rig.gpu.used(0);
    rig.gpu.synchronize(0);
    rig.make(held / 2);
    CHECK(rig.gpu.used(0) <= held + held / 20);
  }
}

TEST_CASE("busy streams share under a limit") {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    CAPTURE(seed);
    sim::Options options;
    options.device_events = seed % 2 == 0;
    const auto run = [&](Bytes limit) {
      Rig rig(options);
      rig.allocator().set_limit(limit, 1);
      for (int workspace = 0; workspace < 8; ++workspace) rig.make(32 * MiB);
      Server(rig, 8, seed).serve(800);
      return rig.counters();
    };
    const Counters with_room = run(0);
    const Bytes limit = with_room.allocated_bytes.all.peak * 105 / 100;
    REQUIRE(with_room.reserved_bytes.all.peak > limit);
    CHECK_NOTHROW(run(limit));
  }
}

TEST_CASE("long phases that take turns on two streams go on sharing") {
  Rig rig;
  const std::array<StreamRef, 2> streams{kMain, rig.new_stream()};
  for (std::size_t phase = 0; phase < 6; ++phase) {
    for (std::uint64_t i = 0; i < StreamActivity::kAllocationsUntilIdle; ++i) {
      rig.allocator().free(rig.allocator().allocate(GiB, streams[phase % 2]).address);
    }
  }
  CHECK(rig.gpu.used(0) == GiB);
}

TEST_CASE("record_stream delays reuse until that stream has passed the free") {
  Rig rig;
  const StreamRef side = rig.new_stream();
  const Tensor shared = rig.make(16 * MiB);
  rig.share(shared, side);
  rig.drop(shared);
  CHECK(rig.counters().allocated_bytes.all.current == 0);
  CHECK(rig.counters().active_bytes.all.current == 16 * MiB);
  CHECK_FALSE(rig.make(16 * MiB).range.overlaps(shared.range));
  rig.gpu.finish_stream(0, side.handle);
  CHECK(rig.make(16 * MiB).range == shared.range);
}

TEST_CASE("a destroyed stream is never touched, and its memory comes back") {
  Rig rig(gpu_of(128 * MiB));
  const StreamRef foreign = rig.new_stream(0, false);
  rig.drop(rig.make(64 * MiB, foreign));
  const Tensor shared = rig.make(64 * MiB);
  rig.share(shared, foreign);
  rig.gpu.destroy_stream(0, foreign.handle);
  rig.drop(shared);
  CHECK_NOTHROW(rig.make(128 * MiB));
}

TEST_CASE("a new stream with an old handle does not inherit the old stream's order") {
  Rig rig;
  const StreamRef first = rig.new_stream(0, false);
  rig.drop(rig.make(64 * MiB, first));
  rig.gpu.destroy_stream(0, first.handle);
  const StreamRef second = rig.new_stream(0, false);
  REQUIRE(second.handle == first.handle);
  rig.make(64 * MiB, second);
  CHECK(rig.gpu.violations().empty());
}

TEST_CASE("a shortage during another stream's capture makes no illegal call") {
  Rig rig(gpu_of(64 * MiB));
  const StreamRef capturing = rig.new_stream();
  rig.drop(rig.make(64 * MiB, capturing));
  rig.gpu.set_capturing(0, capturing.handle, true);
  CHECK_THROWS_AS(rig.make(64 * MiB), OutOfMemory);
  rig.allocator().empty_cache();
  rig.gpu.set_capturing(0, capturing.handle, false);
  CHECK_NOTHROW(rig.make(64 * MiB));
}

TEST_CASE("devices are independent, and a peer reaches old and new pages") {
  sim::Options options = gpu_of(64 * MiB);
  options.devices = 3;
  Rig rig(options);
  const StreamRef second{1, kDefaultStream, true};
  const Tensor before = rig.make(32 * MiB);
  rig.allocator().device(0).add_peer(1);
  const Tensor after = rig.make(32 * MiB);
  rig.make(64 * MiB, second);
  rig.share(before, second);
  rig.share(after, second);
  CHECK(rig.gpu.violations().empty());
  CHECK(rig.counters(1).allocated_bytes.all.current == 64 * MiB);
  CHECK(rig.allocator().device_if_used(2) == nullptr);
}

}  // namespace
}  // namespace mmgp::testing
