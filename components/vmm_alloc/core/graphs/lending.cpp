#include "components/vmm_alloc/core/graphs/lending.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

bool may_be_lent(const Block& block) {
  return !block.extent.small() && !block.pool->segments && block.other_streams.empty() && !block.shared &&
         !block.pool->heap.pages().asleep() && !block.pool->heap.is_spilled(block.extent.place);
}

}  // namespace

std::optional<Serial> Lending::guard_input(Range bytes, StreamRef stream) {
  const Address address = bytes.begin;
  Block* block = state_.blocks.find(address);
  if (!block || block->requested != bytes.size() || !may_be_lent(*block)) return std::nullopt;
  close_loans_of(address);
  guards_[++last_serial_] = {address, stream};
  ++block->owners;
  return last_serial_;
}

Address Lending::on_input_freed(Serial serial) {
  InputGuard& guard = guards_.at(serial);
  const Address address = guard.address;
  guard.alive = false;
  const bool still_viewed = std::any_of(guards_.begin(), guards_.end(), [&](const auto& other) {
    return other.second.alive && other.second.address == address;
  });
  bool lent = false;
  try {
    lent = !guard.ended && !still_viewed && lend(address, guard.stream);
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): the pool makes do with its own pages.
  }
  if (!lent) guards_.erase(serial);
  return address;
}

bool Lending::end_guard(Serial serial) {
  const auto found = guards_.find(serial);
  if (found == guards_.end()) return false;
  found->second.ended = true;
  if (found->second.alive) return false;
  close_loans_of(guards_.extract(found).mapped().address);
  return true;
}

bool Lending::has_other_streams(Address address) { return !state_.find(address).other_streams.empty(); }

void Lending::wait_for_other_streams(Address address, StreamRef stream) {
  const ScopedStream named(state_.streams, stream);
  const std::vector<Timeline*> others = state_.find(address).other_streams;
  for (Timeline* other : others) {
    if (!named.timeline().join(*other) && !state_.synchronize()) {
      throw std::runtime_error(
          "prepare_reuse cannot wait for a stream that record_stream named for this tensor, while a capture is under "
          "way. "
          "Both streams must be PyTorch's own, and part of that capture.");
    }
  }
}

std::vector<Range> Lending::backing(Range range) {
  const Block* holder = state_.blocks.find(range.begin);
  if (!holder) {
    state_.blocks.for_each(
        [&](const Block& each) { holder = each.extent.place.range.contains(range.begin) ? &each : holder; });
  }
  if (!holder || holder->pool->segments || range.empty()) return {range};
  std::vector<Range> all;
  const Pages& pages = holder->pool->heap.pages();
  Place{range.clip(holder->extent.place.range), holder->view()}.for_each_home([&](Range home) {
    pages.for_each_in(home, [&](Range page, const PhysicalPage*) {
      const Range part = Range::of(pages.first_home(home.clip(page).begin), home.clip(page).size());
      if (all.empty() || all.back().end != part.begin) all.push_back({part.begin, part.begin});
      all.back().end = part.end;
    });
  });
  return all;
}

bool Lending::lend(Address address, StreamRef hint) {
  const auto scope = state_.pools.scope_of_this_thread(hint);
  const Block& block = state_.find(address);
  if (!scope || scope->pool.segments || !may_be_lent(block)) return false;
  Heap& heap = scope->pool.heap;
  const ScopedStream named(state_.streams, scope->stream);
  Timeline& user = named.timeline();
  Timeline& owner = block.arena->timeline;
  const bool capturing = user.known_to_capture();
  if (capturing) {
    // Work from before the capture is ordered by whoever fills the input. Work in another branch of it is not.
    const bool outside = owner.stream().permanent ? !owner.known_to_capture() : !block.pool->heap.keeps_views();
    if (&owner != &user && !outside) return false;
  } else if (&owner != &user && !state_.timeline.make_wait(user, state_.timeline.now()) && !state_.synchronize()) {
    return false;
  }
  Loan* loan = heap.loans().find(address);
  if (!loan) {
    loan = &heap.loans().add(block.pool->heap.pages(), block.extent.place, user);
    ++state_.find(address).loans;
    ++scope->pool.references;
  }
  heap.loans().open(*loan, heap.arena_of(user));
  if (capturing) heap.keep_views();
  return true;
}

void Lending::close_loans_of(Address lender) {
  state_.pools.for_each([&](Pool& pool) { pool.heap.loans().close(lender); });
}

// A pool may reuse its own freed block. Any other pool's may be written by a graph that this pool knows nothing of.
void Lending::keep_freed_lender(const Block& block) {
  Pool& pool = *block.pool;
  if (block.loans == 1 && block.other_streams.empty() && pool.heap.free_lender(*block.arena, block.extent.place)) {
    --pool.references;
  } else {
    freed_lenders_.emplace(block.address(), block);
  }
  state_.note_released(block);
}

// A lender may itself lie in lent bytes, so one repayment can allow another.
void Lending::repay_loans() {
  for (bool again = true; std::exchange(again, false);) {
    state_.pools.for_each([&](Pool& pool) {
      const auto lender = pool.heap.loans().repay_one(pool.is_dead());
      if (!lender) return;
      again = true;
      --pool.references;
      if (*lender == Address{}) return;
      const auto freed = freed_lenders_.find(*lender);
      Block& block = freed == freed_lenders_.end() ? state_.find(*lender) : freed->second;
      if (--block.loans > 0 || freed == freed_lenders_.end()) return;
      block.pool->free(block);
      --block.pool->references;
      freed_lenders_.erase(freed);
    });
  }
}

}  // namespace mmgp
