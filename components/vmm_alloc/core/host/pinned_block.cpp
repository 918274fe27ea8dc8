#include "components/vmm_alloc/core/host/pinned_block.h"

#include <atomic>
#include <future>

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

constexpr Bytes kBytesInATurn = 16 * MiB;
constexpr Bytes kTurnsBetweenChecks = 16;
constexpr unsigned kMostThreads = 16;

// Drivers and systems have several ways to say that they pin no more.
bool is_refusal(Status status) {
  return status == Status::kOutOfMemory || status == Status::kInvalidValue || status == Status::kOperatingSystem ||
         status == Status::kNotSupported;
}

}  // namespace

PinnedBlock::PinnedBlock(Driver& driver, int device, PinnedBudget& ram, const std::string& owner, Bytes size,
                         os::InChild child)
    : driver_(driver),
      device_(device),
      claim_(ram, driver, owner, round_up(size, os::page_size())),
      range_(os::map_ram(round_up(size, os::page_size()), child)) {
  if (range_.empty() && ram.reclaim()) range_ = os::map_ram(round_up(size, os::page_size()), child);
  if (range_.empty()) throw RamShort("the system refused to map more RAM");
  try {
    touch(ram);
    Status status = driver.register_ram(device, range_, &on_device_);
    if (status == Status::kOutOfMemory && ram.reclaim()) status = driver.register_ram(device, range_, &on_device_);
    if (is_refusal(status)) throw RamShort("the driver refused to pin more RAM (" + driver.describe(status) + ")");
    check(driver, status, "pin RAM");
  } catch (...) {
    os::unmap_ram(range_);
    throw;
  }
}

// A range that the driver still knows must not be mapped anew, so it is leaked.
PinnedBlock::~PinnedBlock() {
  if (driver_.unregister_ram(device_, range_.begin) == Status::kOk) os::unmap_ram(range_);
}

// Page faults are most of the cost of pinning, and the driver would take them on one thread.
void PinnedBlock::touch(const PinnedBudget& ram) {
  const Bytes turns = round_up(range_.size(), kBytesInATurn) / kBytesInATurn;
  std::atomic<Bytes> next{0};
  const auto work = [&, step = os::page_size()] {
    for (Bytes turn = next++; turn < turns; turn = next++) {
      const Range rest{range_.begin + turn * kBytesInATurn, range_.end};
      try {
        if (turn % kTurnsBetweenChecks == kTurnsBetweenChecks - 1) ram.keep_margin(driver_, rest.size());
      } catch (const RamShort&) {
        next = turns;
        throw;
      }
      for (Bytes at = 0; at < std::min(rest.size(), kBytesInATurn); at += step) {
        *reinterpret_cast<volatile char*>(raw(rest.begin + at)) = 0;
      }
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<Bytes>({turns, os::usable_cores(), kMostThreads})) {
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));
  }
  work();
  for (auto& helper : helpers) helper.get();
}

}  // namespace mmgp
