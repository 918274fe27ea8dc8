#include "components/vmm_alloc/api/vmm_alloc.h"

#include <doctest/doctest.h>

#include <array>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "components/vmm_alloc/api/plugin.h"

namespace {

constexpr uint64_t kMiB = uint64_t{1} << 20;
constexpr mmgp_stream kMain{0, 0, 1};

struct Simulated {
  Simulated() { REQUIRE(mmgp_open_simulated(nullptr, 64 * kMiB, &allocator) == MMGP_OK); }
  ~Simulated() { mmgp_close(allocator); }
  Simulated(const Simulated&) = delete;
  Simulated& operator=(const Simulated&) = delete;

  mmgp_allocator* allocator = nullptr;
  mmgp_receipt receipt{};
};

TEST_CASE_FIXTURE(Simulated, "a free takes its size from the allocator's own record") {
  REQUIRE(mmgp_allocate(allocator, 3 * kMiB + 1, kMain, &receipt) == MMGP_OK);
  CHECK(receipt.allocated == 3 * kMiB + 512);
  REQUIRE(mmgp_free(allocator, receipt.address, &receipt) == MMGP_OK);
  CHECK(receipt.size == 3 * kMiB + 512);
  CHECK(receipt.allocated == 0);
  CHECK(receipt.reserved == 4 * kMiB);
}

TEST_CASE_FIXTURE(Simulated, "each kind of failure has its code and its text") {
  CHECK(mmgp_allocate(allocator, 65 * kMiB, kMain, &receipt) == MMGP_OUT_OF_MEMORY);
  CHECK(std::string(mmgp_last_error()).rfind("CUDA out of memory.", 0) == 0);
  CHECK(mmgp_free(allocator, 4096, &receipt) == MMGP_INVALID_ARGUMENT);
  CHECK(std::string(mmgp_last_error()) == "this address was not allocated by mmgp");
  CHECK(mmgp_allocate(allocator, 1, {0, -1, 1}, &receipt) == MMGP_INVALID_ARGUMENT);
  CHECK(mmgp_allocate(allocator, 1, {0, 1, 1}, &receipt) == MMGP_FAILED);
  CHECK(mmgp_empty_cache(nullptr) == MMGP_INVALID_ARGUMENT);
  CHECK(mmgp_allocate(allocator, 64 * kMiB, kMain, &receipt) == MMGP_OK);
}

TEST_CASE_FIXTURE(Simulated, "statistics and settings leave an unused device alone") {
  mmgp_counters counters;
  mmgp_driver_usage usage;
  CHECK(mmgp_set_limit(allocator, kMiB, 1) == MMGP_OK);
  CHECK(mmgp_reset_peaks(allocator, 0) == MMGP_OK);
  CHECK(mmgp_get_counters(allocator, 0, &counters) == MMGP_OK);
  REQUIRE(mmgp_simulated_usage(allocator, &usage) == MMGP_OK);
  CHECK(usage.calls == 0);
}

TEST_CASE_FIXTURE(Simulated, "a callback's failure is that of the call that it serves, and of no later one") {
  const auto refuse = [](void*, uint64_t, uint64_t) -> uint64_t {
    mmgp_fail_callback("the source broke");
    return 0;
  };
  const mmgp_source source{nullptr, refuse, [](void*, uint64_t) {}, [](void*) {}};
  const mmgp_route route{nullptr, [](void*, uint64_t) -> int32_t { return 1; }, [](void*) {}, 0, kMain};
  // A pool that has no memory yet can still be given its source.
  REQUIRE(mmgp_open_route(allocator, 0, {0, 1}, route) == MMGP_OK);
  REQUIRE(mmgp_retain_pool(allocator, 0, {0, 1}, &source) == MMGP_OK);
  CHECK(mmgp_allocate(allocator, kMiB, kMain, &receipt) == MMGP_FAILED);
  CHECK(std::string(mmgp_last_error()) == "the source broke");
  REQUIRE(mmgp_close_route(allocator, 0, {0, 1}) == MMGP_OK);
  REQUIRE(mmgp_set_collector(allocator, [](uint64_t, int32_t) -> int64_t { return 0; }) == MMGP_OK);
  CHECK(mmgp_allocate(allocator, 65 * kMiB, kMain, &receipt) == MMGP_OUT_OF_MEMORY);
}

// PyTorch's std::function is never mingw's. tests/windows passes that build one of MSVC's.
#ifndef __MINGW32__
TEST_CASE_FIXTURE(Simulated, "the plug-in takes PyTorch's C++ arguments, and throws what PyTorch can catch") {
  using Pool = std::pair<unsigned long long, unsigned long long>;
  using Filter = std::function<bool(void*)>;
  void* const volatile address = reinterpret_cast<void*>(&mmgp_plugin_begin_pool);
  const auto begin_pool = reinterpret_cast<void (*)(int, Pool, Filter)>(address);
  const auto asked = std::make_shared<int>(0);
  const auto count = [asked](void* stream) { return ++*asked > 0 && stream == nullptr; };
  const auto large = [count, ballast = std::array<char, 256>{}](void* stream) { return count(stream) && !ballast[0]; };
  const auto owners = asked.use_count();
  mmgp_plugin_attach(allocator, nullptr);
  for (const uint64_t second : {1, 2}) {
    begin_pool(0, {7, second}, second == 1 ? Filter(count) : Filter(large));
    mmgp_piece block{};
    REQUIRE(mmgp_find_block(allocator, reinterpret_cast<uintptr_t>(mmgp_plugin_allocate(1, 0, nullptr)), &block) ==
            MMGP_OK);
    CHECK((block.pool.first == 7 && block.pool.second == second));
    mmgp_plugin_end_pool(0, block.pool);
    CHECK(asked.use_count() == owners);
  }
  CHECK(*asked >= 2);
  CHECK_THROWS_WITH_AS(mmgp_plugin_allocate(65 * kMiB, 0, nullptr), doctest::Contains("CUDA out of memory."),
                       std::runtime_error);
}
#endif

}  // namespace
