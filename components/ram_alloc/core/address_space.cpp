#include "components/ram_alloc/core/address_space.h"

namespace mmgp::ram {
namespace {

constexpr Bytes kStep = 16 * GiB;
constexpr Bytes kRationedStep = 64 * MiB;

}  // namespace

AddressSpace::~AddressSpace() {
  if (move_failed_) return;
  for (const auto& [end, reservation] : reservations_) system_.unreserve(reservation.whole);
}

Range AddressSpace::grow(Bytes size) {
  // The extra huge page allows for alignment and leaves a gap at the end, so no system call spans two reservations.
  const Bytes least = round_up(size, kHugePage) + kHugePage;
  Range whole = system_.reserve(std::max(least, system_.rations_addresses() ? kRationedStep : kStep));
  if (whole.empty()) whole = system_.reserve(least);
  if (whole.empty()) return {};
  const Range usable = huge_pages_inside({whole.begin, whole.end - 1});
  reservations_[usable.end] = {whole, usable};
  uncommitted_.add(usable);
  holes_.add(usable);
  usable_ += usable.size();
  return usable;
}

Range AddressSpace::shrink_at(Address address) {
  const auto found = reservations_.upper_bound(address);
  const auto [whole, usable] = found->second;
  if (!uncommitted_.contains(usable) || !system_.unreserve(whole)) return {};
  reservations_.erase(found);
  uncommitted_.take(usable);
  holes_.take_all_in(usable);
  usable_ -= usable.size();
  return usable;
}

AddressSpace::Committed AddressSpace::commit(Range range) {
  Committed done;
  for (const Run part : uncommitted_.take_all_in(range)) {
    done.whole = done.whole && system_.commit(part.range);
    if (done.whole) {
      done.parts.push_back(part.range);
      holes_.take_all_in(part.range);
      seams_.insert({part.range.begin, part.range.end});
    } else {
      uncommitted_.add(part.range);
    }
  }
  return done;
}

bool AddressSpace::decommit(Range range) {
  const bool may_be_hole = holes_.count() < kMostHoles || holes_.run_at(range.begin - 1) || holes_.run_at(range.end);
  if (!(may_be_hole ? system_.decommit(range) : system_.discard(range))) return false;
  uncommitted_.add(range);
  if (!may_be_hole) return true;
  holes_.add(range);
  seams_.erase(seams_.lower_bound(range.begin), seams_.upper_bound(range.end));
  return true;
}

Range AddressSpace::move(Range from, Address to) {
  while (!from.empty()) {
    const auto seam = seams_.upper_bound(from.begin);
    const Range piece{from.begin, seam == seams_.end() ? from.end : std::min(*seam, from.end)};
    const Range target = Range::of(to, piece.size());
    if (!system_.move(piece, to)) {
      move_failed_ = true;
      return target;
    }
    seams_.insert({target.begin, target.end});
    to = target.end;
    from.begin = piece.end;
  }
  return {};
}

}  // namespace mmgp::ram
