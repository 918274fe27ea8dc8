#include "components/vmm_alloc/api/vmm_alloc.h"

#include <doctest/doctest.h>

#include <string>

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

}  // namespace
