// Watches on a graph's inputs, and the loans that follow their deaths.
#include "components/vmm_alloc/core/device.h"
#include "components/vmm_alloc/core/errors.h"

namespace mmgp {
namespace {

bool may_be_lent(const Block& block) {
  return !block.extent.small() && !block.pool->segments && block.other_streams.empty() && !block.shared &&
         !block.pool->heap.pages().asleep() && !block.pool->heap.is_spilled(block.extent.place);
}

}  // namespace

std::optional<Device::Serial> Device::watch(Range bytes, StreamRef stream) {
  const std::lock_guard lock(mutex_);
  const Address address = bytes.begin;
  Block* block = blocks_.find(address);
  if (!block || block->requested != bytes.size() || !may_be_lent(*block)) return std::nullopt;
  close_loans_of(address);
  watches_[++last_serial_] = {address, stream};
  ++block->owners;
  return last_serial_;
}

void Device::note_death(Serial serial) {
  const std::lock_guard lock(mutex_);
  Watch& watch = watches_.at(serial);
  const Address address = watch.address;
  watch.alive = false;
  const bool still_viewed = std::any_of(watches_.begin(), watches_.end(), [&](const auto& other) {
    return other.second.alive && other.second.address == address;
  });
  bool lent = false;
  try {
    lent = !watch.ended && !still_viewed && lend(address, watch.stream);
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): the pool makes do with its own pages.
  }
  if (!lent) watches_.erase(serial);
  disown(find(address));
  update_levels();
}

bool Device::end_watch(Serial serial) {
  const std::lock_guard lock(mutex_);
  const auto found = watches_.find(serial);
  if (found == watches_.end()) return false;
  found->second.ended = true;
  if (found->second.alive) return false;
  close_loans_of(watches_.extract(found).mapped().address);
  return true;
}

bool Device::has_other_streams(Address address) {
  const std::lock_guard lock(mutex_);
  return !find(address).other_streams.empty();
}

void Device::wait_for_other_streams(Address address, StreamRef stream) {
  const std::lock_guard lock(mutex_);
  const Streams::Named named(streams_, stream);
  const std::vector<Timeline*> others = find(address).other_streams;
  for (Timeline* other : others) {
    if (!named.timeline().join(*other) && !synchronize()) {
      throw std::runtime_error("a stream that is recorded on the tensor cannot be waited for across a capture's edge");
    }
  }
}

std::vector<Range> Device::backing(Range range) {
  const std::lock_guard lock(mutex_);
  const Block* holder = blocks_.find(range.begin);
  if (!holder) {
    blocks_.for_each(
        [&](const Block& each) { holder = each.extent.place.range.contains(range.begin) ? &each : holder; });
  }
  if (!holder || holder->pool->segments || range.empty()) return {range};
  std::vector<Range> all;
  const Pages& pages = holder->pool->heap.pages();
  Place{range.clip(holder->extent.place.range), holder->view()}.for_each_home([&](Range home) {
    pages.for_each_in(home, [&](Range page, const Physical*) {
      const Range part = Range::of(pages.first_home(home.clip(page).begin), home.clip(page).size());
      if (all.empty() || all.back().end != part.begin) all.push_back({part.begin, part.begin});
      all.back().end = part.end;
    });
  });
  return all;
}

bool Device::lend(Address address, StreamRef hint) {
  const auto scope = pools_.scope_of_this_thread(hint);
  const Block& block = find(address);
  if (!scope || scope->pool.segments || !may_be_lent(block)) return false;
  Heap& heap = scope->pool.heap;
  const Streams::Named named(streams_, scope->stream);
  Timeline& user = named.timeline();
  Timeline& owner = block.arena->timeline;
  const bool capturing = user.known_to_capture();
  if (capturing) {
    // Work from before the capture is ordered by whoever fills the input. Work in another branch of it is not.
    const bool outside = owner.stream().permanent ? !owner.known_to_capture() : !block.pool->heap.keeps_views();
    if (&owner != &user && !outside) return false;
  } else if (&owner != &user && !timeline_.make_wait(user, timeline_.now()) && !synchronize()) {
    return false;
  }
  Loan* loan = heap.find_loan(address);
  if (!loan) {
    loan = &heap.add_loan(block.pool->heap, block.extent.place, user);
    ++find(address).loans;
    ++scope->pool.holds;
  }
  heap.open_loan(*loan, heap.arena_of(user));
  if (capturing) heap.keep_views();
  return true;
}

void Device::close_loans_of(Address lender) {
  pools_.for_each([&](Pool& pool) { pool.heap.close_loan(lender); });
}

// A pool may reuse its own freed block. Any other pool's may be written by a graph that this pool knows nothing of.
void Device::keep_for_loans(const Block& block) {
  Pool& pool = *block.pool;
  if (block.loans == 1 && block.other_streams.empty() && pool.heap.free_lender(*block.arena, block.extent.place)) {
    --pool.holds;
  } else {
    freed_lenders_.emplace(block.address(), block);
  }
  note_released(block);
}

// The device is idle. A lender may itself lie in lent bytes, so one repayment can allow another.
void Device::repay_loans() {
  for (bool again = true; std::exchange(again, false);) {
    pools_.for_each([&](Pool& pool) {
      const auto lender = pool.heap.repay_a_loan(pool.is_dead());
      if (!lender) return;
      again = true;
      --pool.holds;
      if (*lender == Address{}) return;
      const auto freed = freed_lenders_.find(*lender);
      Block& block = freed == freed_lenders_.end() ? find(*lender) : freed->second;
      if (--block.loans > 0 || freed == freed_lenders_.end()) return;
      block.pool->free(block);
      --block.pool->holds;
      freed_lenders_.erase(freed);
    });
  }
}

}  // namespace mmgp
