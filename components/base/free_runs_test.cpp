#include "components/base/free_runs.h"

#include <doctest/doctest.h>

#include <array>
#include <random>
#include <stdexcept>

namespace mmgp {
namespace {

Range span(std::uint64_t begin, std::uint64_t end) { return {Address{begin}, Address{end}}; }

TEST_CASE("neighbouring runs merge, and keep the latest epoch") {
  FreeRuns runs;
  runs.add(span(10, 20), 7);
  runs.add(span(30, 40), 2);
  CHECK(runs.add(span(20, 30), 1) == span(10, 40));
  runs.take(span(15, 35));
  CHECK(runs.count() == 2);
  CHECK(runs.run_at(Address{39}).value_or(Run{}).epoch == 7);
}

TEST_CASE("the best fit is the smallest run, and among equals the lowest") {
  FreeRuns runs;
  for (const Range range : {span(0, 50), span(90, 100), span(60, 70), span(80, 85)}) runs.add(range);
  CHECK(runs.best_fit(6).value_or(Run{}).range == span(60, 70));
  CHECK_FALSE(runs.best_fit(51).has_value());
}

TEST_CASE("thousands of runs agree with a plain bitmap") {
  constexpr std::uint64_t kBytes = 6000;
  constexpr std::array<std::uint64_t, 3> kPercentFree{50, 99, 1};
  FreeRuns runs;
  std::vector<bool> free(kBytes);
  std::mt19937_64 random(0);
  for (std::uint64_t step = 0; step < 90'000; ++step) {
    const std::uint64_t at = random() % kBytes;
    REQUIRE(runs.contains(span(at, at + 1)) == free[at]);
    const bool wanted = random() % 100 < kPercentFree[step / 30'000];
    if (wanted && !free[at]) runs.add(span(at, at + 1), step);
    if (!wanted && free[at]) runs.take(span(at, at + 1));
    free[at] = wanted;
    if (step % 7 == 0) REQUIRE(runs.best_fit(1).has_value() == (runs.total() > 0));
    if (step % 500 == 0) runs.validate();
  }
}

TEST_CASE("a byte is neither freed nor taken twice") {
  FreeRuns runs;
  runs.add(span(10, 20));
  CHECK_THROWS_AS(runs.add(span(19, 30)), std::logic_error);
  CHECK_THROWS_AS(runs.take(span(15, 21)), std::logic_error);
  CHECK(runs.total() == 10);
}

}  // namespace
}  // namespace mmgp
