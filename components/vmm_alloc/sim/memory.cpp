#include "components/vmm_alloc/sim/memory.h"

#include <fcntl.h>
#include <linux/falloc.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <string>

#include "components/vmm_alloc/sim/violation.h"

namespace mmgp::sim {
namespace {

constexpr Bytes kBackingFileSize = Bytes{1} << 50;  // Sparse.
constexpr int kInaccessible = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
#ifdef __aarch64__
constexpr long kMemfdCreate = 279;  // glibc 2.17 knows neither the function nor its number.
#else
constexpr long kMemfdCreate = 319;
#endif

void* host(Address address) { return reinterpret_cast<void*>(raw(address)); }

}  // namespace

Memory::Memory(Bytes granule, bool backed) : granule_(granule), next_physical_(granule) {
  if (!backed) return;
  file_ = static_cast<int>(syscall(kMemfdCreate, "simulated-vram", 0));
  require(file_ >= 0 && ftruncate(file_, kBackingFileSize) == 0, "the host has no memfd");
}

Memory::~Memory() {
  if (file_ < 0) return;
  for (const auto& [end, range] : reservations_) munmap(host(range.begin), range.size());
  close(file_);
}

Status Memory::reserve(Bytes size, Address* begin) {
  require(size > 0 && size % granule_ == 0, "a reservation is not made of granules");
  if (file_ < 0) {
    *begin = next_address_;  // Reservations touch each other, as real ones may.
    next_address_ = next_address_ + size;
  } else {
    void* start = mmap(nullptr, size + granule_, PROT_NONE, kInaccessible, -1, 0);
    if (start == MAP_FAILED) return Status::kOutOfMemory;
    const Range got = Range::of(Address{reinterpret_cast<std::uint64_t>(start)}, size + granule_);
    *begin = Address{round_up(raw(got.begin), granule_)};
    if (*begin != got.begin) munmap(start, *begin - got.begin);
    munmap(host(*begin + size), got.end - (*begin + size));
  }
  reservations_[*begin + size] = Range::of(*begin, size);
  return Status::kOk;
}

void Memory::free_addresses(Range range) {
  const auto found = reservations_.find(range.end);
  require(found != reservations_.end() && found->second == range, "freed addresses are not one reservation");
  const auto mapping = mappings_.upper_bound(range.begin);
  require(mapping == mappings_.end() || !mapping->second.range.overlaps(range), "freed addresses are still mapped");
  if (file_ >= 0) munmap(host(range.begin), range.size());
  reservations_.erase(found);
}

PageHandle Memory::create(int device, Bytes size) {
  require(size > 0 && size % granule_ == 0, "a page is not made of granules");
  const PageHandle handle{next_physical_};
  pages_[handle] = {device, size, file_, next_physical_};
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

// The file is the backing one, opened anew. Its position is the page's offset, plus its size in granules.
Status Memory::export_page(PageHandle handle, FileHandle* file) const {
  const auto page = pages_.find(handle);
  require(page != pages_.end() && !page->second.released, "a released page is exported");
  if (file_ < 0) return Status::kNotSupported;
  const int opened = open(("/proc/self/fd/" + std::to_string(page->second.file)).c_str(), O_RDWR | O_CLOEXEC);
  if (opened < 0) return Status::kUnknown;
  lseek(opened, static_cast<off_t>(page->second.offset + page->second.size / granule_), SEEK_SET);
  *file = FileHandle{opened};
  return Status::kOk;
}

Status Memory::import_page(FileHandle file, PageHandle* handle) {
  const off_t position = lseek(static_cast<int>(file), 0, SEEK_CUR);
  const int copy = position > 0 && file_ >= 0 ? fcntl(static_cast<int>(file), F_DUPFD_CLOEXEC, 0) : -1;
  if (copy < 0) return Status::kInvalidValue;
  const Bytes size = static_cast<Bytes>(position) % granule_ * granule_;
  *handle = PageHandle{next_physical_};
  pages_[*handle] = {0, size, copy, round_down(static_cast<Bytes>(position), granule_)};
  next_physical_ += size;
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
  if (file_ >= 0) {
    void* at = mmap(host(range.begin), range.size(), PROT_NONE, MAP_SHARED | MAP_FIXED, page->second.file,
                    static_cast<off_t>(page->second.offset));
    require(at != MAP_FAILED, "the host refused a mapping");
  }
  mappings_[range.end] = {range, handle, {}};
  ++page->second.mappings;
}

void Memory::grant(Range range, int accessor) {
  for (const Address end : whole_mappings(range)) mappings_.at(end).access.set(accessor);
  if (file_ >= 0) mprotect(host(range.begin), range.size(), PROT_READ | PROT_WRITE);
}

std::size_t Memory::unmap(Range range) {
  const std::vector<Address> ends = whole_mappings(range);
  if (file_ >= 0) {
    void* at = mmap(host(range.begin), range.size(), PROT_NONE, kInaccessible | MAP_FIXED, -1, 0);
    require(at != MAP_FAILED, "the host refused to drop a mapping");
  }
  for (const Address end : ends) {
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
  if (page.file != file_) {
    close(page.file);
    return;
  }
  if (file_ >= 0) {
    fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(page.offset),
              static_cast<off_t>(page.size));
  }
  used_[page.device] -= page.size;
}

}  // namespace mmgp::sim
