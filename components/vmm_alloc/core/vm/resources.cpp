#include "components/vmm_alloc/core/vm/resources.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

Bytes granule_of(Driver& driver, int device) {
  Bytes granule = 0;
  check(driver, driver.granularity(device, &granule), "tell its page size");
  return granule;
}

std::pair<Bytes, Bytes> free_and_total(Driver& driver, int device) {
  Bytes free = 0;
  Bytes total = 0;
  check(driver, driver.memory_info(device, &free, &total), "tell how much memory is free");
  return {free, total};
}

Bytes first_step(Bytes vram) { return 2 * std::clamp(vram, 512 * MiB, 256 * GiB); }

}  // namespace

PhysicalPage::PhysicalPage(Resources& resources, Bytes size, Residence residence)
    : resources_(resources), size_(size), residence_(residence) {
  Driver& driver = resources.driver_;
  if (residence == Residence::kVram) {
    check(driver, driver.create_page(resources.device_, size, &handle_), "create a page");
    resources.note_reserved(size);
    return;
  }
  claim_.emplace(resources.ram_, driver, residence == Residence::kRam ? kSpillOwner : kRegionsOwner, size);
  const auto create = [&] { return driver.create_ram_page(resources.device_, size, &handle_); };
  Status status = create();
  if (status == Status::kOutOfMemory && resources.ram_.reclaim()) status = create();
  if (status == Status::kOutOfMemory) throw RamShort("the driver could not pin more RAM");
  check(driver, status, "create a page in RAM");
  if (residence == Residence::kRam) resources.note_spill_taken(size);
}

PhysicalPage::~PhysicalPage() {
  if (residence_ == Residence::kRam) resources_.note_spill_returned(size_);
  resources_.owed_releases_.push_back({handle_, residence_ == Residence::kVram ? size_ : 0});
  resources_.retry_cleanups();
}

Mapping::Mapping(Resources& resources, AddressSpace& space, Range range, PageHandle page)
    : resources_(resources), space_(space), range_(range) {
  check(resources.driver_, resources.driver_.map(resources.device_, range_, page), "map a page");
  space.gaps().take(range_);
  resources.mapped_[range.begin] = range.size();
  ++resources.mappings_made_;
}

void Mapping::point_to(const PhysicalPage* page) {
  Driver& driver = resources_.driver_;
  if (mapped_) check(driver, driver.unmap(resources_.device_, range_), "unmap a page");
  mapped_ = false;
  resources_.mapped_.erase(range_.begin);
  if (!page) return;
  check(driver, driver.map(resources_.device_, range_, page->handle()), "map a page");
  mapped_ = true;
  resources_.mapped_[range_.begin] = range_.size();
  ++resources_.mappings_made_;
  resources_.grant_access(range_);
}

Mapping::~Mapping() {
  if (!mapped_) {
    space_.gaps().add(range_);
    return;
  }
  resources_.mapped_.erase(range_.begin);
  resources_.owed_unmaps_.push_back({&space_, range_});
  resources_.retry_cleanups();
}

Resources::Resources(Driver& driver, int device, PinnedBudget& ram)
    : driver_(driver),
      device_(device),
      ram_(ram),
      granule_(granule_of(driver, device)),
      total_(free_and_total(driver, device).second),
      home_space_(driver, device, granule_, first_step(total_)),
      view_space_(driver, device, granule_, first_step(total_)) {}

Bytes Resources::driver_free() const { return free_and_total(driver_, device_).first; }

bool Resources::has_ram_pages() {
  if (!has_ram_pages_) {
    const Status status = driver_.probe_ram_pages(device_);
    if (status != Status::kNotSupported) check(driver_, status, "try a page in RAM");
    has_ram_pages_ = status == Status::kOk;
  }
  return *has_ram_pages_;
}

std::vector<std::unique_ptr<Mapping>> Resources::map_side_by_side(
    const std::vector<std::pair<PageHandle, Bytes>>& pages) {
  Bytes total = 0;
  for (const auto& [handle, size] : pages) total += size;
  const Range range = Range::of(view_space_.find_gap(total), total);
  std::vector<std::unique_ptr<Mapping>> mappings;
  Address at = range.begin;
  for (const auto& [handle, size] : pages) {
    mappings.push_back(std::make_unique<Mapping>(*this, view_space_, Range::of(at, size), handle));
    at = at + size;
  }
  grant_access(range);
  return mappings;
}

void Resources::grant_access(Range range) {
  check(driver_, driver_.grant_access(device_, range, device_), "set access to a page");
  for (const int peer : peers_) check(driver_, driver_.grant_access(device_, range, peer), "give a peer access");
}

void Resources::add_peer(int peer) {
  if (peer == device_ || std::count(peers_.begin(), peers_.end(), peer) > 0) return;
  for (const auto& [begin, size] : mapped_) {
    check(driver_, driver_.grant_access(device_, Range::of(begin, size), peer), "give a peer access");
  }
  peers_.push_back(peer);
}

Address Resources::allocate_plain(Bytes size) {
  Address address{};
  check(driver_, driver_.allocate_plain(device_, size, &address), "make an ordinary allocation");
  return address;
}

void Resources::free_plain(Range range, bool was_reserved) {
  owed_frees_.push_back({range.begin, was_reserved ? range.size() : 0});
  retry_cleanups();
}

void Resources::note_reserved(Bytes size) {
  reserved_ += size;
  ++pages_created_;
}

void Resources::note_spill_taken(Bytes size) {
  spill_pages_.add(size);
  fresh_spill_ += size;
}

void Resources::note_released(Bytes size) {
  if (size == 0) return;
  reserved_ -= size;
  ++pages_released_;
}

Status Resources::retry_cleanups() {
  for (; !owed_frees_.empty(); owed_frees_.pop_front()) {
    if (const Status status = driver_.free_plain(device_, owed_frees_.front().address); status != Status::kOk)
      return status;
    note_released(owed_frees_.front().reserved);
  }
  // A page is back with the driver only when its last mapping is gone, so no release counts before the unmaps.
  for (; !owed_unmaps_.empty(); owed_unmaps_.pop_front()) {
    const OwedUnmap owed = owed_unmaps_.front();
    if (const Status status = driver_.unmap(device_, owed.range); status != Status::kOk) return status;
    owed.space->gaps().add(owed.range);
  }
  for (; !owed_releases_.empty(); owed_releases_.pop_front()) {
    const OwedRelease owed = owed_releases_.front();
    if (const Status status = driver_.release_page(device_, owed.handle); status != Status::kOk) return status;
    note_released(owed.reserved);
  }
  return Status::kOk;
}

void Resources::finish_cleanups() { check(driver_, retry_cleanups(), "take free pages back"); }

}  // namespace mmgp
