// The physical pages of a heap. A page's home is its primary mapping, which never moves, and a view is an alias
// mapping. A byte is identified by its home address.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "components/vmm_alloc/core/vm/host_backup.h"

namespace mmgp {

class Pages {
 public:
  using Listener = std::function<void(Range pages, bool mapped)>;

  // Another heap's page, which outlives its second home here.
  struct Borrowed {
    const PhysicalPage* physical;
    Address first_home;
  };

  Pages(Resources& resources, Listener listener) : resources_(resources), listener_(std::move(listener)) {}

  // Creates pages of `page` bytes, and one for the rest, side by side from `at`, which starts a gap at home. It creates
  // all of them, or none. The final `last_page` bytes are a page of their own.
  Range add(Address at, Bytes bytes, Bytes page, Residence residence = Residence::kVram, Bytes last_page = 0);
  Range add_borrowed(const std::vector<Borrowed>& pages);
  // Releases pages. `range` must consist of whole pages that nothing uses or aliases, all of one kind: own, borrowed or
  // in RAM.
  void remove(Range range);

  // The page that holds this address.
  Range page_at(Address address) const { return entries_[index_at(address)].home; }
  // Where this byte is at home in the heap that owns its page.
  Address first_home(Address address) const;
  // `inside` gives the pages that lie wholly in `range`, which may be none. `around` gives those that it touches.
  Range inside(Range range) const;
  Range around(Range range) const { return {page_at(range.begin).begin, page_at(range.end - 1).end}; }
  std::size_t count_in(Range range) const { return index_at(range.end - 1) - index_at(range.begin) + 1; }

  // Calls `visit(home, physical)` for each page that `range` touches. A sleeping page may have no physical one.
  template <class Visit>
  void for_each_in(Range range, Visit visit) const {
    for (std::size_t i = index_at(range.begin); i < entries_.size() && entries_[i].home.begin < range.end; ++i) {
      visit(entries_[i].home, entries_[i].page->physical);
    }
  }

  // Calls `visit(part, in_ram)` for each stretch of `range` that is in pages for spilled bytes, or in others.
  template <class Visit>
  void for_each_part(Range range, Visit visit) const {
    if (ram_bytes_ == 0) return visit(range, false);
    for (std::size_t i = index_at(range.begin); !range.empty(); ++i) {
      const Entry& entry = entries_[i];
      if (entry.home.end < range.end && entries_[i + 1].in_ram == entry.in_ram) continue;
      visit(Range{range.begin, std::min(entry.home.end, range.end)}, entry.in_ram);
      range.begin = entry.home.end;
    }
  }
  // Calls `visit(home, in_ram)` for each page that is not borrowed.
  template <class Visit>
  void for_each_own(Visit visit) const {
    for (const Entry& entry : entries_) {
      if (!entry.page->is_borrowed()) visit(entry.home, entry.in_ram);
    }
  }
  std::vector<Range> in_ram() const;
  bool asleep() const { return asleep_; }
  bool has_host_backup() const;
  void drop_host_backups();

  // Keeps count of the free bytes that cannot be given away, because their page is partly in use.
  void note_use(Range range, bool in_use);
  Bytes stranded_bytes(bool in_ram = false) const { return stranded_[in_ram].bytes; }
  std::size_t partly_used() const { return stranded_[false].pages; }

  Bytes granule() const { return resources_.granule(); }
  bool empty() const { return entries_.empty(); }
  std::size_t ram_count() const { return ram_count_; }
  Bytes ram_bytes() const { return ram_bytes_; }
  // `count` and `bytes` leave out the pages that hold spilled blocks.
  std::size_t count() const { return entries_.size() - ram_count_; }
  Bytes bytes() const { return bytes_; }
  // The borrowed pages, which `count` and `bytes` include.
  std::size_t borrowed_count() const { return borrowed_count_; }
  Bytes borrowed_bytes() const { return borrowed_bytes_; }
  Bytes own_bytes() const { return bytes_ - borrowed_bytes_; }
  // Checks the invariants. `free` must hold every byte that is not in use.
  void validate(const FreeRuns& free) const;

 private:
  friend class Mover;

  struct Page {
    Page(Resources& resources, Address at, Bytes size, Residence residence)
        : own(std::make_unique<PhysicalPage>(resources, size, residence)),
          physical(own.get()),
          first_home(at),
          mapping(resources, resources.home_space(), at, *physical) {}
    Page(Resources& resources, Address at, Borrowed page)
        : physical(page.physical),
          first_home(page.first_home),
          mapping(resources, resources.home_space(), at, *physical) {}

    bool is_borrowed() const { return first_home != mapping.range().begin; }
    void adopt(std::unique_ptr<PhysicalPage> fresh) {
      own = std::move(fresh);
      physical = own.get();
    }

    std::unique_ptr<PhysicalPage> own;
    std::unique_ptr<HostBackup> backup;
    const PhysicalPage* physical;
    Address first_home;
    Mapping mapping;
  };
  struct Entry {
    Range home;
    Bytes used = 0;  // The bytes that are used by ranges that cover only a part of the page.
    std::unique_ptr<Page> page;
    bool in_ram = false;

    Bytes stranded() const { return used == 0 ? 0 : home.size() - used; }
  };
  struct Stranded {
    Bytes bytes = 0;
    std::size_t pages = 0;

    void change(Bytes before, Bytes after) {
      bytes = bytes + after - before;
      pages = pages + (after > 0 ? 1 : 0) - (before > 0 ? 1 : 0);
    }
  };

  std::vector<Entry*> outside_spill();
  void set_asleep(bool asleep);
  void note_unspilled(Entry& entry);
  void insert(std::vector<Entry> fresh, Range all);
  std::size_t index_at(Address address) const;
  void note_use_of(Entry& entry, Range range, bool in_use);

  Resources& resources_;
  Listener listener_;
  std::vector<Entry> entries_;  // These are sorted by address.
  // Where the last search for a nearby address ended. A wrong guess costs only the search.
  static constexpr Bytes kBytesPerGuess = 2 * MiB;
  static constexpr std::size_t kMostGuesses = 16384;
  mutable std::vector<std::uint32_t> guesses_{0};  // Their number is a power of two.
  Bytes bytes_ = 0;
  std::size_t borrowed_count_ = 0;
  Bytes borrowed_bytes_ = 0;
  std::size_t ram_count_ = 0;
  Bytes ram_bytes_ = 0;
  std::array<Stranded, 2> stranded_{};  // The first is for VRAM, and the second for RAM.
  bool asleep_ = false;
};

}  // namespace mmgp
