#include "components/vmm_alloc/paging/planner/twin_supply.h"

namespace mmgp::paging {
namespace {

// A resident storage that keeps its twin can leave again with no copy. So more RAM than the shortfall saves time.
constexpr Bytes kAllowanceAtFirst = 1 * GiB;
constexpr Bytes kKeptAhead = 256 * MiB;
constexpr Bytes kMuchSpareRam = 1 * GiB;

}  // namespace

bool TwinSupply::save(Storage& storage, bool may_wait) {
  const Bytes size = storage.size;
  if (!twins_.has_room_for(size) && (is_allowed(size) || !take_from_residents(size))) {
    if (!may_wait) {
      if (is_allowed(size)) twins_.grow_ahead(size);
    } else if (!(twins_.finish_growing() && twins_.has_room_for(size))) {
      if (!is_allowed(size)) release_empty_chunks();
      Device& device = allocator_.device(device_);
      if (device.call(&PagingRoom::levels, storage.home, false).spare_ram >= kMuchSpareRam) {
        allocator_.release_spare_ram();
      }
      if (!twins_.grow(size) && !take_from_residents(size)) {
        allocator_.release_spare_ram();
        release_empty_chunks();
        twins_.grow(size);
      }
    }
  }
  const bool is_saved = moves_.save(storage);
  stay_ahead(size);
  return is_saved;
}

void TwinSupply::stay_ahead(Bytes usual_twin) {
  if (twins_.unused() < kKeptAhead && is_allowed(std::min(usual_twin, kKeptAhead)))
    twins_.grow_ahead(std::min(usual_twin, kKeptAhead));
  update_accounts();
}

bool TwinSupply::release() {
  twins_.finish_growing();
  for (Storage* storage : agenda_.in_vram()) {
    if (storage->is_resident()) moves_.discard_spare_copy(*storage);
  }
  shortfall_ = 0;
  const bool has_released = release_empty_chunks();
  update_accounts();
  return has_released;
}

bool TwinSupply::is_within_allowance(Bytes size) {
  return twins_.has_room_for(size) || is_allowed(size) || take_from_residents(size);
}

bool TwinSupply::is_allowed(Bytes more) const {
  return twins_.held() + TwinHeap::chunk_for(more) <= kAllowanceAtFirst + shortfall_ + shortfall_ / 2;
}

// Those that are needed soonest are the least likely to leave.
bool TwinSupply::take_from_residents(Bytes size) {
  Bytes available = twins_.unused();
  for (const Storage* storage : agenda_.in_vram()) available += storage->twin ? storage->size : 0;
  if (available < size) return false;
  for (Storage* storage : agenda_.in_vram()) {
    if (!storage->is_resident() || !storage->twin || storage->is_chosen) continue;
    moves_.discard_spare_copy(*storage);
    if (twins_.has_room_for(size)) return true;
  }
  return false;
}

bool TwinSupply::release_empty_chunks() {
  const bool can = twins_.has_empty_chunk() && allocator_.device(device_).call(&DeviceState::wait_until_idle);
  if (can) twins_.release_empty_chunks();
  return can;
}

void TwinSupply::update_accounts() {
  const Bytes held = twins_.held();
  if (held == accounted_) return;
  allocator_.device(device_).call(&PagingRoom::resize_twin_heap, accounted_, held);
  if (held > accounted_ && moves_.paged_out().added > 0) registry_.tell_later(Notice::kPagedOut, device_, held);
  accounted_ = held;
}

}  // namespace mmgp::paging
