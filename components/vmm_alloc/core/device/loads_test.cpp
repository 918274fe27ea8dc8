// Loads on which an allocator can lose badly, and a seeded search for more. All times are the simulated driver's.
#include "components/vmm_alloc/testing/loads.h"

#include <doctest/doctest.h>

#include <cstdlib>
#include <random>

#include "components/vmm_alloc/testing/rig.h"

namespace mmgp::testing {
namespace {

// Allocates and frees with no kernels, which would make these long loads slow to judge.
struct Job {
  explicit Job(Bytes vram = 80 * GiB) : rig(gpu_of(vram)) {}

  Address make(Bytes size) { return rig.allocator().allocate(size, kMain).address; }
  std::vector<Address> make(Bytes size, std::size_t count) {
    std::vector<Address> all(count);
    for (Address& each : all) each = make(size);
    return all;
  }
  void drop(const std::vector<Address>& all) {
    for (const Address each : all) rig.allocator().free(each);
  }
  // Makes pairs of blocks, frees the first of each, and empties the cache. Returns the second ones.
  std::vector<Address> outlive(Bytes neighbour, Bytes survivor, std::size_t count) {
    std::vector<Address> neighbours(count);
    std::vector<Address> survivors;
    for (Address& each : neighbours) {
      each = make(neighbour);
      survivors.push_back(make(survivor));
    }
    drop(neighbours);
    rig.allocator().empty_cache();
    return survivors;
  }
  double milliseconds() const { return rig.gpu.usage().microseconds / 1000; }
  double held_over_live() {
    const Counters now = rig.counters();
    return static_cast<double>(now.reserved_bytes.all.current) / static_cast<double>(now.allocated_bytes.all.current);
  }
  void grow_unevenly(Bytes per_token, int steps) {
    for (int step = 0; step < steps; ++step) {
      tokens += 1 + random() % 8;
      for (Address& cache : caches) drop({std::exchange(cache, make(tokens * per_token))});
    }
  }

  Rig rig;
  std::mt19937_64 random{0};
  std::array<Address, 64> caches{};
  Bytes tokens = 256;
};

TEST_CASE("no seeded load costs far more VRAM or driver time than under a plain caching allocator") {
  const char* wanted = std::getenv("MMGP_LOADS");
  const std::uint64_t count = wanted ? std::stoull(wanted) : 40;
  for (std::uint64_t seed = 0; seed < count; ++seed) {
    const Load load = Load::of_seed(seed);
    INFO(load.describe());
    const Outcome outcome = play(load);
    CHECK(outcome.ours.peak <= outcome.plain.peak * 4 / 3 + 256 * MiB);
    if (load.pools == 0) CHECK(outcome.ours.at_end <= 2 * outcome.plain.at_end + outcome.live_peak / 4 + 64 * MiB);
    CHECK(outcome.ours.driver_seconds <= 3 * outcome.plain.driver_seconds + outcome.job_seconds + 0.3);
  }
}

TEST_CASE("caches that grow in uneven steps take pages instead of views") {
  for (const Bytes per_token : {6 * KiB, 16 * KiB, 40 * KiB}) {
    Job job;
    job.grow_unevenly(per_token, 200);
    CHECK(job.milliseconds() < 150);
    CHECK(job.held_over_live() < 1.4);
  }
}

TEST_CASE("pages that only save time are not taken from a full GPU, and go back when another library fills it") {
  Job tight(1300 * MiB);
  CHECK_NOTHROW(tight.grow_unevenly(16 * KiB, 200));

  Job job(8 * GiB);
  job.grow_unevenly(16 * KiB, 200);
  job.drop({job.caches.begin(), job.caches.begin() + 32});
  const Bytes held = job.rig.gpu.used(0);
  const std::uint64_t released = job.rig.counters().events.pages_released;
  const auto go_on = [&] {
    for (int step = 0; step < 1024; ++step) job.drop({job.make(512)});
    return job.rig.counters().events.pages_released;
  };
  CHECK(go_on() == released);
  Address ballast{};
  REQUIRE(job.rig.gpu.allocate_plain(0, 8 * GiB - held - 64 * MiB, &ballast) == Status::kOk);
  CHECK(go_on() > released);
  job.rig.gpu.free_plain(0, ballast);
}

TEST_CASE("a MemPool's pages that only save time serve the main pool in a shortage") {
  Job job(8 * GiB);
  Device& device = job.rig.allocator().device(0);
  device.open_route({PoolId::named(0, 1), [](StreamHandle) { return true; }, false});
  job.grow_unevenly(16 * KiB, 200);
  device.with_pools([](Pools& pools) { pools.close(PoolId::named(0, 1)); });
  job.drop({job.caches.begin(), job.caches.end()});
  CHECK_NOTHROW(job.make(7 * GiB + 512 * MiB));
}

TEST_CASE("blocks that outlive larger neighbours keep little more than their own bytes") {
  const std::vector<std::array<Bytes, 3>> cases{
      {3 * GiB, 6 * MiB, MiB}, {0, 100 * MiB, 20 * MiB},      {0, 150 * MiB, 24 * MiB}, {0, 6 * MiB, MiB},
      {0, 30 * MiB, 2 * MiB},  {14 * GiB, 30 * MiB, 3 * MiB}, {0, 100 * MiB, 12 * MiB}, {9 * GiB, 20 * MiB, 512 * KiB}};
  for (const auto& [cached, neighbour, survivor] : cases) {
    INFO((survivor / KiB));
    Job job;
    job.drop({job.make(cached)});
    job.outlive(neighbour, survivor, 409);
    CHECK(job.held_over_live() < 1.05);
  }
}

TEST_CASE("large blocks keep at most a granule more than their segments would, whatever the job's past") {
  const std::vector<std::array<Bytes, 2>> cases{{12, 12},  {14, 10}, {11, 11}, {95, 17},
                                                {101, 17}, {20, 20}, {5, 11},  {11, 12}};
  for (const bool has_grown : {false, true}) {
    Job job;
    if (has_grown) job.grow_unevenly(16 * KiB, 200);
    job.drop({job.caches.begin(), job.caches.end()});
    for (const auto& [neighbour, survivor] : cases) {
      INFO(neighbour, " and ", survivor);
      job.rig.allocator().empty_cache();
      const std::vector<Address> survivors = job.outlive(neighbour * MiB, survivor * MiB, 100);
      const Bytes for_shared_granules = neighbour % 2 > survivor % 2 ? 100 * MiB : 0;
      CHECK(job.rig.gpu.used(0) <= 102 * round_up(survivor * MiB, 2 * MiB) + for_shared_granules);
      job.drop(survivors);
    }
  }
}

TEST_CASE("a job that empties the cache after each step gets large pages, unless the GPU is nearly full") {
  const auto pages_of_a_later_step = [](Bytes vram) {
    Job job(vram);
    std::uint64_t before = 0;
    for (int step = 0; step < 3; ++step) {
      before = job.rig.counters().events.pages_created;
      job.drop(job.make(400 * MiB, 10));
      job.rig.allocator().empty_cache();
    }
    return job.rig.counters().events.pages_created - before;
  };
  CHECK(pages_of_a_later_step(80 * GiB) == 40);
  CHECK(pages_of_a_later_step(5 * GiB) == 250);
}

TEST_CASE("among thousands of holes, the few whole pages are still found") {
  Job job;
  const std::vector<Address> pages = job.make(2 * MiB, 8);
  const std::vector<Address> blocks = job.make(5 * MiB, 4000);
  for (std::size_t at = 0; at < blocks.size(); at += 2) job.drop({blocks[at]});
  for (std::size_t at = 0; at < pages.size(); at += 2) job.drop({pages[at]});
  const Bytes held = job.rig.gpu.used(0);
  job.rig.allocator().set_limit(held, 1);
  CHECK_NOTHROW(job.make(16 * MiB));
  CHECK(job.rig.gpu.used(0) == held);
}

TEST_CASE("a burst of frees leaves the next request few holes to sort in") {
  Job job;
  const std::vector<Address> blocks = job.make(MiB + 512, 10'000);
  for (std::size_t at = 0; at < blocks.size(); at += 2) job.drop({blocks[at]});
  job.rig.allocator().device(0).with_pools([](Pools& pools) {
    const FreeRuns& free = (*pools.main().heap.arenas().begin())->free;
    CHECK(free.count() >= 5000);
    CHECK(free.backlog() < 1024);
  });
}

TEST_CASE("a request that fails asks the driver little") {
  Job job(8 * GiB);
  job.make(4 * GiB);
  const std::uint64_t before = job.rig.gpu.usage().calls;
  CHECK_THROWS(job.make(6 * GiB));
  CHECK(job.rig.gpu.usage().calls - before <= 4);
}

}  // namespace
}  // namespace mmgp::testing
