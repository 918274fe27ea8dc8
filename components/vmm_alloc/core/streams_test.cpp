// How bytes pass between streams and devices.
#include <doctest/doctest.h>

#include "components/vmm_alloc/core/errors.h"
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

TEST_CASE("a busy stream's free pages are waited for on the GPU, and only when VRAM is short") {
  Rig rig(gpu_of(128 * MiB));
  const StreamRef side = rig.new_stream();
  rig.drop(rig.make(64 * MiB, side));
  rig.make(64 * MiB);
  CHECK(rig.counters().events.recoveries == 0);
  rig.make(64 * MiB);
  CHECK(rig.counters().events.recoveries == 1);
  CHECK(rig.counters().events.synchronizations == 0);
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
