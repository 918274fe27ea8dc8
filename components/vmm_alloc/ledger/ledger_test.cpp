#include "components/vmm_alloc/ledger/ledger.h"

#include <doctest/doctest.h>

#include <random>
#include <thread>
#include <tuple>

#include "components/vmm_alloc/ledger/page_map.h"
#include "components/vmm_alloc/ledger/trace.h"

namespace mmgp {
namespace {

using ByTag = std::map<std::uint64_t, Bytes>;

ByTag by_tag(Ledger& ledger, const Ledger::Moment& moment) {
  ByTag found;
  for (const Ledger::Group& group : moment.groups) {
    found[std::stoull(ledger.describe(static_cast<OriginId>(group.origin)))] = group.bytes;
  }
  return found;
}

// It copies what is live at every new peak, which the ledger must match without doing so.
void run_random_job(Ledger& ledger, int device, bool has_phases) {
  constexpr Bytes kLeast = 40;
  std::mt19937_64 chance(static_cast<std::uint64_t>(device));
  std::map<Address, std::pair<Bytes, std::uint64_t>> live;
  ByTag now;
  ByTag at_peak;
  Bytes total = 0;
  Bytes peak = 0;
  for (int step = 0; step < 3000; ++step) {
    const Address address{chance() % 64};
    if (const auto found = live.find(address); found != live.end()) {
      const auto [size, tag] = found->second;
      live.erase(found);
      ledger.note_free(device, address, size, total -= size);
      if (size >= kLeast) now[tag] -= size;
      if (now[tag] == 0) now.erase(tag);
    } else {
      const Bytes size = 1 + chance() % 100;
      Origins::tag = chance() % 5;
      live[address] = {size, Origins::tag};
      total += size;
      ledger.note_allocation(device, address, size, {total, total});
      if (size >= kLeast) now[Origins::tag] += size;
    }
    const bool begins_phase = has_phases && step % 200 == 199;
    if (begins_phase) ledger.begin_phase();
    if (total > peak || begins_phase) std::tie(peak, at_peak) = std::pair(total, now);
    CHECK(by_tag(ledger, ledger.now(device, 0)) == now);
    CHECK(by_tag(ledger, ledger.at_peak(device, 0)) == at_peak);
    CHECK(ledger.at_peak(device, 0).total == peak);
  }
}

TEST_CASE("the ledger knows what was live at each phase's peak") {
  Ledger ledger;
  ledger.set_least(40);
  run_random_job(ledger, 0, true);
}

TEST_CASE("threads on their own devices share a ledger") {
  Ledger ledger;
  ledger.set_least(40);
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
  CHECK(ledger.now(0, 0).groups.empty());
  CHECK(ledger.totals().at(0).freed == 1);
  CHECK(ledger.take_peaks(0).reserved == 8);
  CHECK(ledger.take_peaks(0).allocated == 0);
}

TEST_CASE("the table of origins is bounded") {
  Origins origins;
  for (std::uint64_t key = 2; key < Origins::kCapacity; ++key) REQUIRE(origins.find_or_add(key) == key);
  CHECK(origins.find_or_add(0) == Origins::kOverflow);
  CHECK(origins.find_or_add(7) == 7);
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
