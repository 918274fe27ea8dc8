#include "components/vmm_alloc/sim/memory.h"

#include "components/vmm_alloc/sim/violation.h"

namespace mmgp::sim {

Memory::Memory(Bytes granule, bool backed) : granule_(granule), next_physical_(granule) {
  if (backed) backing_.emplace(granule);
}

Memory::~Memory() {
  if (!backing_) return;
  for (const auto& [end, mapping] : mappings_) Backing::unmap(mapping.range);
  for (const auto& [end, range] : reservations_) Backing::unreserve(range);
  for (const auto& [handle, page] : pages_) backing_->destroy(page.store);
}

Status Memory::reserve(Bytes size, Address* begin) {
  require(size > 0 && size % granule_ == 0, "a reservation is not made of granules");
  if (!backing_) {
    *begin = next_address_;  // Reservations touch each other, as real ones may.
    next_address_ = next_address_ + size;
  } else if (const auto got = backing_->reserve(size)) {
    *begin = *got;
  } else {
    return Status::kOutOfMemory;
  }
  reservations_[*begin + size] = Range::of(*begin, size);
  return Status::kOk;
}

void Memory::free_addresses(Range range) {
  const auto found = reservations_.find(range.end);
  require(found != reservations_.end() && found->second == range, "freed addresses are not one reservation");
  const auto mapping = mappings_.upper_bound(range.begin);
  require(mapping == mappings_.end() || !mapping->second.range.overlaps(range), "freed addresses are still mapped");
  if (backing_) Backing::unreserve(range);
  reservations_.erase(found);
}

PageHandle Memory::create(int device, Bytes size) {
  require(size > 0 && size % granule_ == 0, "a page is not made of granules");
  const PageHandle handle{next_physical_};
  pages_[handle] = {device, size, backing_ ? backing_->create(next_physical_, size) : Backing::Store{}};
  next_physical_ += size;
  used_[device] += size;
  return handle;
}

Bytes Memory::release(PageHandle handle) {
  const auto found = pages_.find(handle);
  require(found != pages_.end() && !found->second.released, "a page is released twice");
  found->second.released = true;
  const Bytes size = found->second.size;
  forget_if_unused(handle);
  return size;
}

Status Memory::export_page(PageHandle handle, FileHandle* file) const {
  const auto page = pages_.find(handle);
  require(page != pages_.end() && !page->second.released, "a released page is exported");
  return backing_ ? backing_->export_page(page->second.store, file) : Status::kNotSupported;
}

Status Memory::import_page(FileHandle file, PageHandle* handle) {
  const auto store = backing_ ? backing_->import_page(file) : std::nullopt;
  if (!store) return Status::kInvalidValue;
  *handle = PageHandle{next_physical_};
  pages_[*handle] = {0, store->size, *store, true};
  next_physical_ += store->size;
  return Status::kOk;
}

void Memory::map(Range range, PageHandle handle) {
  const auto page = pages_.find(handle);
  require(page != pages_.end() && !page->second.released, "a released page is mapped");
  require(page->second.size == range.size(), "a page is mapped in part");
  require(raw(range.begin) % granule_ == 0, "a mapping is not aligned");
  const auto reservation = reservations_.upper_bound(range.begin);
  require(reservation != reservations_.end() && reservation->second.contains(range), "a mapping is not reserved");
  const auto next = mappings_.upper_bound(range.begin);
  require(next == mappings_.end() || !next->second.range.overlaps(range), "an address is mapped twice");
  if (backing_) Backing::map(range, page->second.store);
  mappings_[range.end] = {range, handle, {}};
  ++page->second.mappings;
}

void Memory::grant(Range range, int accessor) {
  for (const Address end : whole_mappings(range)) {
    Mapping& mapping = mappings_.at(end);
    mapping.access.set(accessor);
    if (backing_) Backing::grant(mapping.range);
  }
}

std::size_t Memory::unmap(Range range) {
  const std::vector<Address> ends = whole_mappings(range);
  for (const Address end : ends) {
    if (backing_) Backing::unmap(mappings_.at(end).range);
    const PageHandle handle = mappings_.extract(end).mapped().page;
    --pages_.at(handle).mappings;
    forget_if_unused(handle);
  }
  return ends.size();
}

void Memory::register_ram(Range range) {
  require(!is_registered(range.begin) && !is_registered(range.end - 1), "RAM is pinned twice");
  registered_[range.end] = {range, Address{next_physical_}};
  next_physical_ += round_up(range.size(), granule_);
  used_[kRam] += range.size();
}

Range Memory::unregister_ram(Address begin) {
  const auto found = registered_.upper_bound(begin);
  require(found != registered_.end() && found->second.first.begin == begin, "RAM that was not pinned is unpinned");
  const Range range = registered_.extract(found).mapped().first;
  used_[kRam] -= range.size();
  return range;
}

bool Memory::is_registered(Address address) const {
  const auto found = registered_.upper_bound(address);
  return found != registered_.end() && found->second.first.contains(address);
}

bool Memory::is_reserved(Address address) const {
  const auto found = reservations_.upper_bound(address);
  return found != reservations_.end() && found->second.contains(address);
}

bool Memory::is_mapped(Address address) const {
  const auto found = mappings_.upper_bound(address);
  return (found != mappings_.end() && found->second.range.contains(address)) || is_registered(address);
}

std::vector<Range> Memory::translate(Range range, int accessor) const {
  if (is_registered(range.begin)) {
    const auto& [whole, first] = registered_.upper_bound(range.begin)->second;
    require(whole.contains(range), "an address beyond pinned RAM is used");
    return {Range::of(first + (range.begin - whole.begin), range.size())};
  }
  std::vector<Range> physical;
  auto found = mappings_.upper_bound(range.begin);
  for (Address at = range.begin; at < range.end; ++found) {
    require(found != mappings_.end() && found->second.range.contains(at), "an unmapped address is used");
    const Mapping& mapping = found->second;
    require(mapping.access.test(accessor), "an address is used by a device that has no access to it");
    const Range part = mapping.range.clip(range);
    const Address page{static_cast<std::uint64_t>(mapping.page)};
    physical.push_back(Range::of(page + (part.begin - mapping.range.begin), part.size()));
    at = part.end;
  }
  return physical;
}

Bytes Memory::used(int device) const {
  const auto found = used_.find(device);
  return found == used_.end() ? 0 : found->second;
}

Bytes Memory::address_space() const {
  Bytes total = 0;
  for (const auto& [end, range] : reservations_) total += range.size();
  return total;
}

std::vector<Address> Memory::whole_mappings(Range range) const {
  const auto reservation = reservations_.upper_bound(range.begin);
  require(reservation != reservations_.end() && reservation->second.contains(range), "a call spans reservations");
  std::vector<Address> ends;
  auto found = mappings_.upper_bound(range.begin);
  for (Address at = range.begin; at != range.end; at = found++->first) {
    require(found != mappings_.end() && found->second.range.begin == at && found->first <= range.end,
            "a range is not made of whole mappings");
    ends.push_back(found->first);
  }
  return ends;
}

void Memory::forget_if_unused(PageHandle handle) {
  const Page page = pages_.at(handle);
  if (!page.released || page.mappings > 0) return;
  pages_.erase(handle);
  if (backing_) backing_->destroy(page.store);
  if (!page.imported) used_[page.device] -= page.size;
}

}  // namespace mmgp::sim
