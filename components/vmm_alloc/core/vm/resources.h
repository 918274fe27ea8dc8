// One device's pages and mappings as RAII objects, so that rolling back is what destructors do.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "components/vmm_alloc/core/common/counters.h"
#include "components/vmm_alloc/core/host/pinned_budget.h"
#include "components/vmm_alloc/core/vm/address_space.h"

namespace mmgp {

class Resources;

// Where a page lies. kRam holds spilled blocks, and kHostBackup is RAM that holds a sleeping page's contents.
enum class Residence { kVram, kRam, kHostBackup };

constexpr const char* kSpillOwner = "spill";
constexpr const char* kRegionsOwner = "regions";

class PhysicalPage {
 public:
  PhysicalPage(Resources& resources, Bytes size, Residence residence = Residence::kVram);
  ~PhysicalPage();
  PhysicalPage(const PhysicalPage&) = delete;
  PhysicalPage& operator=(const PhysicalPage&) = delete;

  PageHandle handle() const { return handle_; }
  Bytes size() const { return size_; }

 private:
  Resources& resources_;
  PageHandle handle_{};
  Bytes size_;
  Residence residence_;
  std::optional<PinnedBudget::Claim> claim_;
};

// Whoever destroys a mapping must know that no queued work uses its addresses.
class Mapping {
 public:
  // `at` lies in a gap of `space`. The addresses are unusable until `Resources::grant_access`.
  Mapping(Resources& resources, AddressSpace& space, Address at, const PhysicalPage& page)
      : Mapping(resources, space, Range::of(at, page.size()), page.handle()) {}
  Mapping(Resources& resources, AddressSpace& space, Range range, PageHandle page);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  Range range() const { return range_; }
  // Keeps the addresses, and gives them another page with access, or none. If it throws they may have none.
  void point_to(const PhysicalPage* page);

 private:
  Resources& resources_;
  AddressSpace& space_;
  Range range_;
  bool mapped_ = true;
};

class Resources {
 public:
  Resources(Driver& driver, int device, PinnedBudget& ram);
  ~Resources() { retry_cleanups(); }
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;

  Driver& driver() const { return driver_; }
  PinnedBudget& ram() const { return ram_; }
  int device() const { return device_; }
  Bytes granule() const { return granule_; }
  Bytes total() const { return total_; }
  Bytes driver_free() const;
  bool has_ram_pages();

  AddressSpace& home_space() { return home_space_; }
  AddressSpace& view_space() { return view_space_; }
  // This needs no lock.
  bool contains(Address address) const { return home_space_.contains(address) || view_space_.contains(address); }

  // Maps these pages, each given with its size, side by side at new addresses, and grants access to them.
  std::vector<std::unique_ptr<Mapping>> map_side_by_side(const std::vector<std::pair<PageHandle, Bytes>>& pages);
  // Grants access to this device and its peers.
  void grant_access(Range range);
  // Gives a peer access to what is mapped now, and to all that will be.
  void add_peer(int peer);
  // These two make and free the driver's ordinary allocations, like cudaMalloc's.
  Address allocate_plain(Bytes size);
  void free_plain(Range range, bool was_reserved = true);
  // Counts one page or segment. Whoever gets a segment, the driver's or a user's, must note it.
  void note_reserved(Bytes size);
  void note_released(Bytes size);
  // The earlier allocator's segments, which count as reserved too, have changed their size.
  void note_inherited(Bytes from, Bytes to) { reserved_ = reserved_ - from + to; }
  // These two count the memory outside the VRAM that is held for spilled blocks.
  void note_spill_taken(Bytes size);
  void note_spill_returned(Bytes size) { spill_pages_.remove(size); }
  // Returns how much of that memory has been taken since the last call.
  Bytes fresh_spill() { return std::exchange(fresh_spill_, 0); }
  // A destructor cannot fail, so what the driver refused to undo waits for this.
  Status retry_cleanups();
  bool owes_cleanups() const { return !owed_unmaps_.empty() || !owed_releases_.empty() || !owed_frees_.empty(); }
  // Does what `retry_cleanups` does, and throws if the driver still refuses.
  void finish_cleanups();

  // This includes pages whose release is still owed.
  Bytes reserved() const { return reserved_; }
  Stat& spill_pages() { return spill_pages_; }
  std::size_t mappings() const { return mapped_.size(); }
  std::uint64_t pages_created() const { return pages_created_; }
  std::uint64_t pages_released() const { return pages_released_; }
  std::uint64_t mappings_made() const { return mappings_made_; }

 private:
  friend class PhysicalPage;
  friend class Mapping;

  struct OwedUnmap {
    AddressSpace* space;
    Range range;
  };
  struct OwedRelease {
    PageHandle handle;
    Bytes reserved;
  };
  struct OwedFree {
    Address address;
    Bytes reserved;
  };

  Driver& driver_;
  const int device_;
  PinnedBudget& ram_;
  const Bytes granule_;
  const Bytes total_;
  AddressSpace home_space_;
  AddressSpace view_space_;
  std::vector<int> peers_;
  std::map<Address, Bytes> mapped_;
  std::deque<OwedUnmap> owed_unmaps_;
  std::deque<OwedRelease> owed_releases_;
  std::deque<OwedFree> owed_frees_;
  std::optional<bool> has_ram_pages_;
  Stat spill_pages_;
  Bytes fresh_spill_ = 0;
  Bytes reserved_ = 0;
  std::uint64_t pages_created_ = 0;
  std::uint64_t pages_released_ = 0;
  std::uint64_t mappings_made_ = 0;
};

}  // namespace mmgp
