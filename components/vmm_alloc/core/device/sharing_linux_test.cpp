// Two allocators, each on its own simulated GPU, stand for two processes.
#include <doctest/doctest.h>

#include <thread>

#include "components/vmm_alloc/core/device/sharing.h"
#include "components/vmm_alloc/testing/rig.h"

namespace mmgp::testing {
namespace {

struct Process {
  static sim::Options options() {
    sim::Options backed;
    backed.backed = true;
    return backed;
  }
  void close(Address address) { rig.allocator().device(0).call(&SharedBlocks::close_import, address); }

  Rig rig{options()};
  Sharing sharing{rig.allocator()};
};

std::uint64_t word_at(Address address) { return *reinterpret_cast<const std::uint64_t*>(raw(address)); }

TEST_CASE("threads open a block while its owner allocates, and it outlives their queued work") {
  Process sender;
  Process receiver;
  const Tensor before = sender.rig.make(3 * MiB);
  const Tensor tensor = sender.rig.make(37 * MiB);
  sender.rig.gpu.finish_stream(0, kDefaultStream);
  const std::string ticket = sender.sharing.share(tensor.range.begin).handle;
  CHECK(Sharing::is_ticket(ticket));
  CHECK(sender.sharing.share(tensor.range.begin).handle == ticket);
  const auto receive = [&] {
    const Address address = receiver.sharing.open(0, ticket);
    CHECK(word_at(address) == tensor.id);
    CHECK(word_at(address + 37 * MiB - 8) == tensor.id);
    receiver.rig.gpu.launch(0, kDefaultStream, Range::of(address, 37 * MiB), 0);
    receiver.close(address);
  };
  std::thread first(receive);
  std::thread second(receive);
  for (int round = 0; round < 20; ++round) sender.rig.drop(sender.rig.make(5 * MiB));
  first.join();
  second.join();
  CHECK(receiver.rig.gpu.usage().pages == 0);
  sender.rig.drop(before);
}

TEST_CASE("a ticket opens nothing once its block is freed or its process is gone") {
  Process receiver;
  std::string ticket;
  {
    Process sender;
    const Tensor tensor = sender.rig.make(4 * MiB);
    ticket = sender.sharing.share(tensor.range.begin).handle;
    sender.rig.drop(tensor);
    REQUIRE(sender.rig.make(4 * MiB).range == tensor.range);
    CHECK(sender.sharing.share(tensor.range.begin).handle != ticket);
    CHECK_THROWS_WITH(receiver.sharing.open(0, ticket), doctest::Contains("has been freed"));
  }
  CHECK_THROWS_WITH(receiver.sharing.open(0, ticket), doctest::Contains("must still be running"));
}

TEST_CASE("a ticket is served while its device's lock is held") {
  Process sender;
  Process receiver;
  const std::string ticket = sender.sharing.share(sender.rig.make(MiB).range.begin).handle;
  sender.rig.allocator().device(0).with_pools(
      [&](Pools&) { CHECK_NOTHROW(receiver.close(receiver.sharing.open(0, ticket))); });
}

TEST_CASE("an import that fails at any driver call leaves nothing behind") {
  Process sender;
  Process receiver;
  const std::string ticket = sender.sharing.share(sender.rig.make(20 * MiB).range.begin).handle;
  receiver.close(receiver.sharing.open(0, ticket));
  for (const std::string step : {"import_page", "map", "grant_access"}) {
    receiver.rig.gpu.inject([step, left = step == "grant_access" ? 0 : 1](const char* call) mutable {
      return step == call && left-- == 0 ? Status::kUnknown : Status::kOk;
    });
    CHECK_THROWS_WITH(receiver.sharing.open(0, ticket), doctest::Contains("the driver could not"));
    CHECK(receiver.rig.gpu.usage().pages == 0);
  }
}

TEST_CASE("an import that is closed during a capture is unmapped after it") {
  Process sender;
  Process receiver;
  const Address address = receiver.sharing.open(0, sender.sharing.share(sender.rig.make(MiB).range.begin).handle);
  Device& device = receiver.rig.allocator().device(0);
  device.open_route({PoolId::named(0, 1), [](StreamHandle) { return false; }, true});
  receiver.close(address);
  CHECK(receiver.rig.gpu.usage().mappings == 1);
  device.with_pools([](Pools& pools) { pools.close(PoolId::named(0, 1)); });
  device.empty_cache();
  CHECK(receiver.rig.gpu.usage().mappings == 0);
}

}  // namespace
}  // namespace mmgp::testing
