#include "components/vmm_alloc/ledger/ledger.h"

#include <doctest/doctest.h>

#include <random>
#include <thread>

#include "components/vmm_alloc/ledger/page_map.h"
#include "components/vmm_alloc/ledger/trace.h"

namespace mmgp {
namespace {

using ByTag = std::map<std::uint64_t, Bytes>;
using Context = Autograd::Context;
using Backward = Autograd::Backward;

ByTag by_tag(Ledger& ledger, const Ledger::Moment& moment) {
  ByTag found;
  for (const Ledger::Group& group : moment.groups) found[ledger.describe(group.origin).tag] += group.bytes;
  return found;
}

// Allocates and frees on device 0, and keeps the total.
struct Job {
  Address allocate(Bytes size, std::uint64_t tag = 0) {
    Origins::tag = tag;
    total += size;
    const Address address{512 * ++serial};
    ledger.note_allocation(0, address, size, {total, total});
    return address;
  }
  void free(Address address, Bytes size) { ledger.note_free(0, address, size, total -= size); }
  void churn(std::int64_t count) {
    while (count-- > 0) free(allocate(512), 512);
  }
  ByTag held(When when = When::kNow) { return by_tag(ledger, ledger.moment(0, when, 0)); }

  Ledger ledger;
  Bytes total = 0;
  std::uint64_t serial = 0;
};

// It copies what is live at every new peak, which the ledger must match without doing so.
void run_random_job(Ledger& ledger, int device, bool has_phases) {
  std::mt19937_64 chance(static_cast<std::uint64_t>(device));
  std::map<Address, std::pair<Bytes, std::uint64_t>> live;
  ByTag now;
  Bytes total = 0;
  std::map<When, std::pair<Bytes, ByTag>> peaks{
      {When::kHighest, {}}, {When::kPeakOfPhase, {}}, {When::kPeakOfWindow, {}}};
  for (int step = 0; step < 3000; ++step) {
    const Address address{chance() % 64};
    if (const auto found = live.find(address); found == live.end()) {
      const Bytes size = 1 + chance() % 100;
      Origins::tag = chance() % 5;
      live[address] = {size, Origins::tag};
      total += size;
      ledger.note_allocation(device, address, size, {total, total});
      now[Origins::tag] += size;
    } else if (const auto [size, tag] = found->second; chance() % 4 == 0) {
      ledger.note_move(device, address, address, {Away::Kind::kSpilled, 1 + chance() % size});
    } else {
      live.erase(found);
      ledger.note_free(device, address, size, total -= size);
      now[tag] -= size;
      if (now[tag] == 0) now.erase(tag);
    }
    for (auto& [when, peak] : peaks) {
      if (total > peak.first) peak = {total, now};
      if (when == When::kPeakOfWindow && step % 17 != 0) continue;
      const Ledger::Moment moment = ledger.moment(device, when, 50);
      CHECK(std::pair(moment.total, by_tag(ledger, moment)) == peak);
      if (when == When::kPeakOfWindow) peak = {total, now};
    }
    CHECK(by_tag(ledger, ledger.moment(device, When::kNow, 0)) == now);
    if (has_phases && step % 200 == 199) ledger.begin_phase(), peaks[When::kPeakOfPhase] = {total, now};
  }
}

TEST_CASE("the ledger knows what was live at the highest peak, and at those of each phase and window") {
  Ledger ledger;
  run_random_job(ledger, 0, true);
}

TEST_CASE("threads on their own devices share a ledger") {
  Ledger ledger;
  std::thread other([&] { run_random_job(ledger, 3, false); });
  run_random_job(ledger, 1, false);
  other.join();
  CHECK(ledger.devices() == std::vector{1, 3});
}

TEST_CASE("an entry is dropped at its free, also after the least size has risen") {
  Ledger ledger;
  ledger.set_least(1);
  ledger.note_allocation(0, Address{1}, 5, {5, 8});
  ledger.set_least(100);
  ledger.note_free(0, Address{1}, 5, 0);
  CHECK(ledger.moment(0, When::kNow, 0).groups.empty());
  CHECK(ledger.totals().at(0).freed == 1);
  CHECK(ledger.take_activity(0).peak_reserved == 8);
  CHECK(ledger.take_activity(0).peak_allocated == 0);
}

TEST_CASE("small allocations are recorded while their number rises, and large ones always") {
  Job job;
  job.free(job.allocate(512), 512);
  const Address first = job.allocate(512);
  job.churn(SmallAllocations::kLeastCredit + 10);
  const Address passing = job.allocate(512, 1);
  job.allocate(Ledger::kLarge, 2);
  CHECK(job.held() == ByTag{{0, 512}, {2, Ledger::kLarge}});
  CHECK(job.ledger.moment(0, When::kHighest, 0).total == job.total);
  job.free(passing, 512);
  job.free(first, 512);
  // The first two leaks only bring the number back to its old high. The steps are longer than the least credit.
  for (int step = 0; step < 8; ++step) {
    job.churn(3 * SmallAllocations::kLeastCredit);
    job.allocate(512, 3);
  }
  CHECK(job.held().at(3) >= 4 * 512);
}

TEST_CASE("a peak keeps the places that its allocations had then") {
  Job job;
  const Address address = job.allocate(4 * MiB);
  job.ledger.note_move(0, address, Address{1}, {Away::Kind::kPagedOut, 4 * MiB});
  CHECK(job.ledger.moment(0, When::kHighest, 0).groups.at(0).away == 0);
  const Ledger::Group now = job.ledger.moment(0, When::kNow, 0).groups.at(0);
  CHECK((now.away == 4 * MiB && now.where == Away::Kind::kPagedOut));
  job.free(Address{1}, 4 * MiB);
  CHECK(job.held().empty());
}

TEST_CASE("a claim changes an allocation's role at the peak too, and adds one that was not recorded") {
  Job job;
  const Address address = job.allocate(4 * MiB, 7);
  CHECK(job.ledger.unclaimed(0, 0) == 4 * MiB);
  CHECK(job.ledger.claim(0, address, {Role::kWeight, nullptr, nullptr}));
  const OriginId origin = job.ledger.moment(0, When::kHighest, 0).groups.at(0).origin;
  CHECK(job.ledger.describe(origin).role == static_cast<std::uint64_t>(Role::kWeight));
  CHECK(
      (job.ledger.unclaimed(0, 0) == 0 && job.ledger.totals().size() == 1 && job.ledger.totals()[0].origin == origin));
  CHECK_FALSE(job.ledger.claim(0, Address{8}, {Role::kWeight, nullptr, nullptr}));
  CHECK(job.ledger.claim(0, Address{8}, {Role::kWeight, nullptr, nullptr}, 512));
  CHECK(job.held() == ByTag{{0, 512}, {7, 4 * MiB}});
  job.ledger.note_free(0, Address{8}, 512, job.total);
  CHECK(job.held() == ByTag{{7, 4 * MiB}});
}

TEST_CASE("what a backward pass allocates gets the origin of its forward operator") {
  static Autograd state;
  Attribution::probe = [](Bytes, Autograd* answer) { *answer = state; };
  Job job;
  const auto origin_in = [&](Autograd now, std::uint64_t tag) {
    state = now;
    Origins::tag = tag;
    const OriginId origin = job.ledger.origin_of_caller(512);
    return std::pair(job.ledger.describe(origin).tag, static_cast<Role>(job.ledger.describe(origin).role));
  };
  using Found = std::pair<std::uint64_t, Role>;
  CHECK(origin_in({1, 0, 0, 0, Context::kNoGrad, Backward::kNone}, 1) == Found{1, Role::kUnknown});
  CHECK(origin_in({1, 1, 0, 0, Context::kFunction, Backward::kNone}, 1) == Found{1, Role::kUnknown});
  // Node 1 is a view's, and node 2 that of an operator with two results.
  CHECK(origin_in({1, 3, 0, 0, Context::kOperator, Backward::kNone}, 2) == Found{2, Role::kActivation});
  CHECK(origin_in({1, 3, 0, 0, Context::kOperator, Backward::kNone}, 2) == Found{2, Role::kActivation});
  CHECK(origin_in({1, 3, 0, 0, Context::kOperator, Backward::kNone}, 3) == Found{3, Role::kUnknown});
  CHECK(origin_in({1, 4, 0, 0, Context::kFunction, Backward::kNone}, 4) == Found{4, Role::kActivation});
  // Another thread's nodes displace none of these.
  std::thread([&] {
    for (std::uint64_t node = 1; node < 200'000; node += 50)
      origin_in({2, node, 0, 0, Context::kOperator, Backward::kNone}, 5);
  }).join();
  CHECK(origin_in({0, 4, 1, 3, Context::kNoGrad, Backward::kOther}, 9) == Found{4, Role::kBackward});
  CHECK(origin_in({0, 4, 1, 1, Context::kNoGrad, Backward::kGradient}, 9) == Found{2, Role::kGradient});
  CHECK(origin_in({0, 4, 1, ~0ULL, Context::kNoGrad, Backward::kGradient}, 9) == Found{2, Role::kGradient});
  CHECK(origin_in({0, 4, 2, 3, Context::kNoGrad, Backward::kOther}, 9) == Found{9, Role::kBackward});
  Attribution::probe = nullptr;
}

TEST_CASE("the table of origins is bounded") {
  Origins origins;
  for (std::uint64_t key = origins.size(); key < 1000; ++key)
    REQUIRE(origins.of_caller({key}, Role::kUnknown, 1000) == key);
  CHECK(origins.of_caller({5000}, Role::kUnknown, 1000) == Origins::kOverflow);
  CHECK(origins.of_caller({7}, Role::kUnknown, 1000) == 7);
}

TEST_CASE("a trace whose writer falls behind is cut, and says so once") {
  Trace trace(20);
  for (std::uint64_t id = 1; id < 5; ++id)
    trace.note({Change::Kind::kAllocated, Address{id}, 64, {1}, PoolId::named(7, 0)});
  CHECK(trace.take() == "s 0 1\na 1 64 0 1\na 2 64 0 1\ncut\n");
  trace.note({Change::Kind::kFreeRequested, Address{1}, 64, {1}, PoolId::named(7, 0)});
  CHECK(trace.take().empty());
}

TEST_CASE("a map of pages keeps kinds apart, and hides no used or free byte") {
  using Kind = PageUse::Kind;
  const std::vector<PageUse> pages{
      {2 * MiB, 0, Kind::kInRam}, {6 * MiB, 4 * MiB - 1, Kind::kOrdinary}, {2 * MiB, 1, Kind::kGraph}};
  CHECK(map_pages(pages, 100).cells == "v9v8v0g1r0");
  CHECK(map_pages(pages, 2).cells == "v8v0g1r0");
  CHECK(map_pages(pages, 2).cell_size == 4 * MiB);
}

}  // namespace
}  // namespace mmgp
