#include "components/ram_alloc/core/allocator.h"

#include <doctest/doctest.h>

#include <cstring>
#include <random>
#include <thread>

namespace mmgp::ram {
namespace {

// The real system, with failures on demand, its own levels and clock, and a check of each call's preconditions.
class Strict final : public System {
 public:
  ~Strict() override { CHECK((reserved_.total() == 0 || lost_.total() > 0)); }

  bool rations_addresses() override { return rationed; }

  Range reserve(Bytes size) override {
    const Range range = fails() ? Range{} : real_->reserve(size);
    if (!range.empty()) reserved_.add(range);
    return range;
  }

  bool unreserve(Range range) override {
    CHECK(lost_.take_all_in(range).empty());
    if (fails() || !real_->unreserve(range)) return false;
    reserved_.take(range);
    committed_.take_all_in(range);
    return true;
  }

  bool commit(Range range) override {
    CHECK(reserved_.contains(range));
    if (fails() || !real_->commit(range)) return false;
    committed_.add(range);
    return true;
  }

  bool decommit(Range range) override {
    if (fails() || !real_->decommit(range)) return false;
    committed_.take(range);
    return true;
  }

  bool discard(Range range) override {
    if (fails() || !real_->discard(range)) return false;
    committed_.take(range);
    return true;
  }

  bool can_move() override { return real_->can_move(); }

  bool move(Range from, Address to) override {
    const Range target = Range::of(to, from.size());
    CHECK((committed_.contains(from) && committed_.contains(target) && !from.overlaps(target)));
    if (moves_left-- != 0) {
      const bool moved = real_->move(from, to);
      CHECK(moved);
      return moved;
    }
    committed_.take(target);
    lost_.add(target);
    real_->decommit(target);  // Whoever uses it now faults.
    return false;
  }

  std::vector<os::RamLevel> levels() override {
    if (malloc_fails) throw std::bad_alloc();
    return {{64 * GiB, 60 * GiB}, container};
  }
  Time now() override { return time; }

  Bytes committed() const { return committed_.total(); }
  Bytes reserved() const { return reserved_.total(); }

  os::RamLevel container{20 * GiB, 19 * GiB};
  Time time;
  bool rationed = false;
  bool malloc_fails = false;
  int moves_left = -1;
  unsigned one_failure_in = 0;

 private:
  bool fails() { return one_failure_in > 0 && random_() % one_failure_in == 0; }

  const std::unique_ptr<System> real_ = this_system();
  FreeRuns reserved_;
  FreeRuns committed_;
  FreeRuns lost_;
  std::mt19937 random_{1};
};

// One word in every 4 KiB, and the last byte, say whose it is.
struct Tensor {
  unsigned char* bytes = nullptr;
  Bytes size = 0;
  std::uint64_t mark = 0;

  void fill() const {
    for (Bytes at = 0; at + sizeof mark < size; at += 4 * KiB) std::memcpy(bytes + at, &mark, sizeof mark);
    bytes[size - 1] = static_cast<unsigned char>(mark);
  }
  bool intact() const {
    for (Bytes at = 0; at + sizeof mark < size; at += 4 * KiB) {
      if (std::memcmp(bytes + at, &mark, sizeof mark) != 0) return false;
    }
    return bytes[size - 1] == static_cast<unsigned char>(mark);
  }
};

struct Rig {
  explicit Rig(const Settings& settings = {}) {
    allocator.configure(settings);
    allocator.set_enabled(true);
  }
  ~Rig() { system.one_failure_in = 0; }

  Tensor make(Bytes size) {
    const Tensor tensor{static_cast<unsigned char*>(allocator.allocate(size)), size, ++marks * 0x9E3779B97F4A7C15};
    if (tensor.bytes) tensor.fill();
    return tensor;
  }
  void drop(const Tensor& tensor) {
    if (!tensor.bytes) return;
    CHECK((tensor.intact() && allocator.owns(tensor.bytes)));
    allocator.free(tensor.bytes);
  }
  Counters counters() { return allocator.counters(); }

  Strict system;
  Allocator allocator{system};
  std::atomic<std::uint64_t> marks{0};
};

// Leaves 24 MiB in the cache, in runs of 6, between tensors that it returns.
std::vector<Tensor> scatter(Rig& rig) {
  std::vector<Tensor> freed;
  std::vector<Tensor> kept;
  for (int i = 0; i < 4; ++i) {
    freed.push_back(rig.make(4 * MiB));
    freed.push_back(rig.make(2 * MiB));
    kept.push_back(rig.make(2 * MiB));
  }
  for (const Tensor& each : freed) rig.drop(each);
  return kept;
}

// Threads free each other's tensors.
void run_random_job(Rig& rig, int threads, int steps, unsigned seed) {
  std::mutex mutex;
  std::array<Tensor, 24> slots{};
  const auto work = [&](unsigned own_seed) {
    std::mt19937 random(own_seed);
    for (int step = 0; step < steps; ++step) {
      const Bytes most = std::array{8 * KiB, 3 * MiB, 3 * MiB, 14 * MiB}[random() % 4];
      Tensor tensor = random() % 3 == 0 ? Tensor{} : rig.make(1 + random() % most);
      {
        const std::lock_guard lock(mutex);
        std::swap(tensor, slots[random() % slots.size()]);
      }
      rig.drop(tensor);
      if (random() % 64 == 0) rig.allocator.release();
      if (random() % 64 == 0) rig.allocator.set_enabled(random() % 8 != 0);
      rig.allocator.check_pressure();
      rig.allocator.validate();
    }
  };
  std::vector<std::thread> workers;
  workers.reserve(static_cast<std::size_t>(threads));
  for (int i = 0; i < threads; ++i) workers.emplace_back(work, seed++);
  for (std::thread& worker : workers) worker.join();
  for (const Tensor& each : slots) rig.drop(each);
  rig.system.one_failure_in = 0;
  rig.allocator.release();
  const Counters end = rig.counters();
  CHECK(end.reserved == 0);
  CHECK(end.allocations == end.hits + end.fresh);
  CHECK(end.allocations + end.fallbacks == rig.marks);
}

TEST_CASE("freed pages are split and merged, and neighbours share a huge page") {
  Rig rig;
  const Tensor first = rig.make(3 * MiB);
  const Tensor second = rig.make(3 * MiB + 1);
  CHECK(second.bytes == first.bytes + 3 * MiB);
  CHECK(raw(address_of(first.bytes)) % kHugePage == 0);
  CHECK(rig.counters().live == 6 * MiB + rig.system.page_size());
  rig.drop(first);
  rig.drop(second);
  for (const Bytes size : {8 * MiB, MiB, 5 * MiB}) rig.drop(rig.make(size));
  CHECK(rig.counters().hits == 3);
  CHECK(rig.system.committed() == 8 * MiB);
  CHECK(rig.allocator.release() == 8 * MiB);
  CHECK(rig.system.reserved() == 0);
}

#ifndef _WIN32
TEST_CASE("scattered pages move to a larger block, which then takes no fault") {
  Rig rig;
  REQUIRE_MESSAGE(rig.system.can_move(), "this needs Linux 5.7");
  const std::vector<Tensor> kept = scatter(rig);
  auto* bytes = static_cast<unsigned char*>(rig.allocator.allocate(24 * MiB));
  std::size_t kept_contents = 0;
  for (Bytes at = 0; at < 24 * MiB; at += 4 * KiB) kept_contents += bytes[at] != 0 || bytes[at + 1] != 0 ? 1 : 0;
  CHECK(kept_contents == 24 * MiB / (4 * KiB));  // A new page would be zeroed.
  CHECK(rig.counters().remaps == 1);
  CHECK(rig.counters().hits == 1);
  CHECK(rig.system.committed() == 32 * MiB);
  for (const Tensor& each : kept) rig.drop(each);
}

TEST_CASE("after a failed move, its target is never touched and nothing moves again") {
  Rig rig;
  REQUIRE_MESSAGE(rig.system.can_move(), "this needs Linux 5.7");
  const std::vector<Tensor> kept = scatter(rig);
  rig.system.moves_left = 1;
  CHECK(rig.make(24 * MiB).bytes == nullptr);
  for (const Tensor& each : kept) rig.drop(each);
  run_random_job(rig, 1, 200, 1);
  CHECK(rig.counters().fallbacks == 1);
  CHECK(rig.counters().remaps == 0);
  CHECK(rig.system.committed() == 0);
}
#endif

TEST_CASE("the cache keeps to its cap, which by default is 5% of a container's RAM") {
  CHECK(Rig().counters().cache_cap == GiB);
  Rig rig({MiB, 10 * MiB, {}});
  const std::vector<Tensor> kept = scatter(rig);
  CHECK(rig.counters().cached == 10 * MiB);
  CHECK(rig.system.committed() == 18 * MiB);
  const Notice notice = rig.allocator.take_notice().value_or(Notice{});
  CHECK(notice.bytes == 14 * MiB);
  CHECK(notice.count == 5);
  CHECK_FALSE(rig.allocator.take_notice());
  rig.allocator.configure({MiB, 0, {}});
  const Tensor odd = rig.make(MiB);
  CHECK(rig.system.committed() == 9 * MiB);
  rig.drop(odd);
  for (const Tensor& each : kept) rig.drop(each);
  CHECK(rig.system.committed() == 0);
}

TEST_CASE("nothing is cached while a container is short of RAM, or while it is disabled") {
  Rig rig;
  const auto cached_with = [&](Bytes available) {
    rig.system.container.available = available;
    rig.system.time += std::chrono::seconds(2);
    rig.allocator.check_pressure();
    const Bytes before = rig.counters().cached;
    rig.drop(rig.make(8 * MiB));
    return std::pair(before / MiB, rig.counters().cached / MiB);
  };
  CHECK(cached_with(5 * GiB) == std::pair<Bytes, Bytes>(0, 8));
  CHECK(cached_with(5 * GiB - 1) == std::pair<Bytes, Bytes>(0, 0));
  CHECK(rig.allocator.take_notice().value_or(Notice{}).cause == Cause::kPressure);
  rig.allocator.configure({MiB, {}, GiB});
  CHECK(cached_with(2 * GiB) == std::pair<Bytes, Bytes>(0, 8));
  CHECK(cached_with(2 * GiB) == std::pair<Bytes, Bytes>(8, 8));
  rig.system.malloc_fails = true;
  CHECK(cached_with(2 * GiB) == std::pair<Bytes, Bytes>(0, 0));
  rig.system.malloc_fails = false;
  CHECK(cached_with(2 * GiB) == std::pair<Bytes, Bytes>(0, 8));
  const Tensor survivor = rig.make(MiB);
  rig.allocator.set_enabled(false);
  CHECK_FALSE(rig.allocator.wants(GiB));
  CHECK(rig.system.committed() == MiB);
  rig.drop(survivor);
  CHECK(rig.system.committed() == 0);
}

TEST_CASE("while RAM is short, a busy loop keeps a little until the next look") {
  Rig rig;
  rig.system.container.available = GiB;
  for (int step = 0; step < 20; ++step) rig.drop(rig.make(4 * MiB));
  CHECK(rig.counters().hits == 16);
  rig.drop(rig.make(100 * MiB));
  CHECK(rig.counters().cached == 64 * MiB);
  rig.system.time += std::chrono::milliseconds(100);
  rig.allocator.check_pressure();
  CHECK(rig.system.committed() == 0);
}

TEST_CASE("what the system refuses, or could never have, is a fallback") {
  Rig rig;
  rig.drop(rig.make(4 * MiB));
  for (const Bytes size : {65 * GiB, ~Bytes{0} - 1}) CHECK(rig.allocator.allocate(size) == nullptr);
  CHECK(rig.system.reserved() == 0);
  rig.system.one_failure_in = 1;
  CHECK(rig.allocator.allocate(MiB) == nullptr);
  CHECK(rig.counters().fallbacks == 3);
  CHECK_FALSE(rig.allocator.owns(&rig));
}

TEST_CASE("the notices are bounded") {
  Notices notices;
  for (int second = 0; second < 5000; ++second) notices.add(Cause::kCap, 1, System::Time{std::chrono::seconds(second)});
  int count = 0;
  for (; notices.take_oldest(); ++count) {
  }
  CHECK(count == 1024);
}

TEST_CASE("random jobs keep their contents and give everything back, on one thread and on several") {
  unsigned seed = 0;
  for (const int threads : {1, 4}) {
    for (const unsigned one_failure_in : {0U, 8U}) {
      for (const bool rationed : {false, true}) {
        Rig rig({MiB, (rationed ? 12 : 40) * MiB, {}});
        rig.system.one_failure_in = one_failure_in;
        rig.system.rationed = rationed;
        run_random_job(rig, threads, 400 / threads, seed += 4);
        CHECK(rig.system.committed() == 0);
        if (threads > 1) continue;  // Their order is not repeatable.
        CHECK((rig.counters().remaps > 0) == rig.system.can_move());
        CHECK((rig.counters().fallbacks > 0) == (one_failure_in > 0));
      }
    }
  }
}

}  // namespace
}  // namespace mmgp::ram
