// The other tests rely on this GPU to notice each of these mistakes.
#include "components/vmm_alloc/sim/gpu.h"

#include <doctest/doctest.h>

namespace mmgp::sim {
namespace {

constexpr Bytes kPage = 2 * MiB;

// One page at two addresses.
struct Aliased {
  static Options options() {
    Options small;
    small.vram = 2 * kPage;
    small.backed = true;
    return small;
  }

  Aliased() {
    Address begin{};
    REQUIRE(gpu.reserve_addresses(0, 2 * kPage, &begin) == Status::kOk);
    REQUIRE(gpu.create_page(0, kPage, &page) == Status::kOk);
    first = Range::of(begin, kPage);
    second = Range::of(first.end, kPage);
    for (const Range range : {first, second}) {
      REQUIRE(gpu.map(0, range, page) == Status::kOk);
      REQUIRE(gpu.grant_access(0, range, 0) == Status::kOk);
    }
  }

  std::string complaint() const { return gpu.violations().empty() ? "" : gpu.violations().front(); }

  Gpu gpu{options()};
  StreamHandle side = gpu.create_stream(0);
  PageHandle page{};
  Range first;
  Range second;
};

TEST_CASE_FIXTURE(Aliased, "work runs late, and aliases show the same bytes") {
  const auto word = [](Range range) { return reinterpret_cast<volatile int*>(raw(range.begin)); };
  gpu.launch(0, side, first, 1, [&] { *word(first) = 42; });
  CHECK(gpu.query_stream(0, side) == Status::kNotReady);
  CHECK(int{*word(second)} == 0);
  gpu.finish_stream(0, side);
  CHECK(int{*word(second)} == 42);
}

TEST_CASE_FIXTURE(Aliased, "an unmap under queued work is a violation") {
  gpu.launch(0, side, first, 1);
  gpu.unmap(0, second);
  CHECK(complaint() == "");
  gpu.unmap(0, first);
  CHECK(complaint() == "an address is unmapped under queued work");
}

TEST_CASE_FIXTURE(Aliased, "two owners of a byte are a violation") {
  gpu.claim(0, first);
  gpu.claim(0, Range::of(second.begin + 512, 512));
  CHECK(complaint() == "a byte has two live owners");
}

TEST_CASE_FIXTURE(Aliased, "a byte needs an event to pass between streams") {
  gpu.launch(0, side, first, 1);
  gpu.order(0, side, 0, kDefaultStream);
  gpu.launch(0, kDefaultStream, second, 2);
  CHECK(complaint() == "");
  gpu.launch(0, side, first, 3);
  CHECK(complaint() == "a byte passed to another stream with no event between");
}

TEST_CASE_FIXTURE(Aliased, "a query during a capture is a violation") {
  gpu.set_capturing(0, side, true);
  gpu.query_stream(0, side);
  CHECK(complaint() == "a call is illegal on a stream that is capturing");
}

TEST_CASE_FIXTURE(Aliased, "a page is back only when its last mapping is gone") {
  PageHandle other{};
  gpu.release_page(0, page);
  gpu.unmap(0, first);
  CHECK(gpu.create_page(0, 2 * kPage, &other) == Status::kOutOfMemory);
  gpu.unmap(0, second);
  CHECK(gpu.create_page(0, 2 * kPage, &other) == Status::kOk);
  gpu.check_no_leak();
  CHECK(complaint() == "a page leaked");
}

TEST_CASE_FIXTURE(Aliased, "an event on the whole device follows every stream, and wrecks a capture") {
  EventHandle event{};
  REQUIRE(gpu.create_event(0, &event) == Status::kOk);
  gpu.launch(0, side, first, 1);
  gpu.record_device_event(0, event);
  CHECK(gpu.query_event(0, event) == Status::kNotReady);
  gpu.wait_event(0, kDefaultStream, event);
  gpu.launch(0, kDefaultStream, second, 2);
  CHECK(complaint() == "");
  gpu.set_capturing(0, side, true);
  gpu.record_device_event(0, event);
  CHECK(complaint() == "an event is recorded on a device during a capture");
}

}  // namespace
}  // namespace mmgp::sim
