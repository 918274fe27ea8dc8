// The simulated GPUs' pages, reservations and mappings.
#pragma once

#include <bitset>
#include <map>
#include <unordered_map>
#include <vector>

#include "components/vmm_alloc/sim/backing.h"

namespace mmgp::sim {

// Physical bytes have numbers of their own, which are never used twice. A PageHandle is that of its first byte.
class Memory {
 public:
  static constexpr int kRam = -1;  // This device number stands for pinned RAM.

  // If `backed`, addresses are real ones in this process and hold real bytes, aliases included.
  Memory(Bytes granule, bool backed);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  Status reserve(Bytes size, Address* begin);
  void free_addresses(Range range);
  PageHandle create(int device, Bytes size);
  // Returns the page's size.
  Bytes release(PageHandle handle);
  Status export_page(PageHandle handle, FileHandle* file) const;
  Status import_page(FileHandle file, PageHandle* handle);
  void map(Range range, PageHandle handle);
  void grant(Range range, int accessor);
  // Returns the number of mappings that it removed.
  std::size_t unmap(Range range);

  void register_ram(Range range);
  Range unregister_ram(Address begin);
  bool is_registered(Address address) const;

  bool is_reserved(Address address) const;
  bool is_mapped(Address address) const;
  // Returns the physical bytes behind `range`, all of which `accessor` must have access to.
  std::vector<Range> translate(Range range, int accessor) const;

  Bytes used(int device) const;
  Bytes address_space() const;
  std::size_t pages() const { return pages_.size(); }
  std::size_t mappings() const { return mappings_.size(); }

 private:
  struct Page {
    int device = 0;
    Bytes size = 0;
    Backing::Store store;
    bool imported = false;  // An imported page takes none of this GPU's VRAM.
    int mappings = 0;
    bool released = false;
  };
  struct Mapping {
    Range range;
    PageHandle page{};
    std::bitset<kMaxDevices> access;
  };

  std::vector<Address> whole_mappings(Range range) const;
  void forget_if_unused(PageHandle handle);

  Bytes granule_;
  std::optional<Backing> backing_;
  Address next_address_{Bytes{1} << 40};
  Bytes next_physical_;
  std::map<Address, Range> reservations_;  // The key is the reservation's end.
  std::map<Address, Mapping> mappings_;    // The key is the mapping's end.
  // This holds each pinned range and its first physical byte, keyed by the range's end.
  std::map<Address, std::pair<Range, Address>> registered_;
  std::unordered_map<PageHandle, Page> pages_;
  std::unordered_map<int, Bytes> used_;
};

}  // namespace mmgp::sim
