#include "components/vmm_alloc/paging/transfer/moves.h"

namespace mmgp::paging {
namespace {

constexpr unsigned char kPoison = 0xFF;  // This is a NaN in every floating-point type.

}  // namespace

bool Moves::save(Storage& storage) {
  const std::optional<Twin> twin = twins_.take(storage.size);
  if (!twin) return false;
  try {
    bus_.admit(storage.home);
    follow_unknown_streams(storage);
    storage.copy = bus_.copy(Direction::kOut, storage.block, twin->on_host, storage.size);
    storage.twin = twin;
  } catch (const DriverError&) {
    twins_.give_back(*twin);
  }
  return storage.twin.has_value();
}

bool Moves::drop(Storage& storage) try {
  if (storage.is_arriving()) return discard_spare_copy(storage), true;
  if (!storage.twin || bus_.streams().may_be_capturing()) return false;
  await(storage);
  bus_.prepare_to_free();
  if (!registry_.point(storage, true)) return fix_taken(storage), false;
  if (is_checking_) {
    allocator_.driver().fill(index_, Range::of(storage.block, storage.size), kPoison, storage.home.handle);
  }
  free_block(storage);
  return true;
} catch (const DriverError&) {
  return false;
}

Fetch Moves::fetch(Storage& storage, bool may_spill) try {
  if (!storage.twin || bus_.streams().may_be_capturing()) return Fetch::kFailed;
  bus_.admit(storage.home);
  follow_unknown_streams(storage);
  storage.block = device_.page_in(storage.alias(), storage.size, storage.home, may_spill);
  if (storage.is_away()) return Fetch::kNoRoom;
  storage.is_spilled = may_spill;
  paged_out_.remove(storage.size);
  storage.copy = bus_.copy(Direction::kIn, storage.block, storage.twin->on_host, storage.size);
  return Fetch::kStarted;
} catch (const std::runtime_error&) {
  if (!storage.is_away()) free_block(storage);
  return Fetch::kFailed;
}

void Moves::settle(Storage& storage) {
  await(storage);
  if (!registry_.point(storage, false)) fix_taken(storage);
}

void Moves::discard_spare_copy(Storage& storage) {
  if (storage.is_resident()) return free_twin(storage);
  if (storage.is_away()) return;
  await(storage);
  free_block(storage);
}

void Moves::fix(Storage& storage, const char* reason, bool is_now) {
  if (storage.fixed_by) return;
  registry_.note_fixed(storage, reason, is_now);
  storage.has_unknown_streams = true;
  discard_spare_copy(storage);
}

void Moves::fix_taken(Storage& storage) { fix(storage, "native code took its address outside an operator", false); }

Address Moves::bury(Storage& storage) {
  if (storage.is_arriving()) discard_spare_copy(storage);
  if (storage.is_resident()) {
    if (storage.has_moved) outlast_other_streams(storage);
    free_twin(storage);
    return storage.block;
  }
  try {
    follow_unknown_streams(storage);
    free_twin(storage);
  } catch (const DriverError&) {
    storage.twin.reset();  // Work may still be queued on it, so it is never used again.
  }
  paged_out_.remove(storage.size);
  device_.call(&PagingRoom::free_paged_out, storage.alias(), storage.size, storage.home);
  return Address{};
}

// What the job had said with record_stream went with the block that it said it of.
void Moves::outlast_other_streams(Storage& storage) {
  if (!storage.has_left_home && !storage.fixed_by) return;
  try {
    if (storage.fixed_by)
      return bus_.streams().precede_with_unknown(storage.home.handle, JobStreams::NoCapture(bus_.streams()));
  } catch (const DriverError&) {  // NOLINT(bugprone-empty-catch): in a capture, the known streams will have to do.
  }
  bus_.streams().for_each([&](StreamHandle each) { device_.record_stream(storage.block, {index_, each, true}); });
}

void Moves::await(Storage& storage) {
  bus_.admit(storage.home);
  bus_.await(storage.copy, storage.home.handle);
  storage.copy = {};
}

void Moves::follow_unknown_streams(Storage& storage) {
  if (storage.has_unknown_streams) bus_.follow_unknown_streams();
  storage.has_unknown_streams = false;
}

void Moves::free_block(Storage& storage) {
  device_.page_out(std::exchange(storage.block, Address{}), storage.alias());
  storage.is_spilled = false;
  if (paged_out_.added == 0) registry_.tell_later(Notice::kPagedOut, index_, storage.size);
  paged_out_.add(storage.size);
}

// A save that is under way goes on, but nobody waits for it: the next save to these bytes is on the same stream.
void Moves::free_twin(Storage& storage) {
  if (storage.twin) twins_.give_back(*storage.twin);
  storage.twin.reset();
  storage.copy = {};
}

}  // namespace mmgp::paging
