// Other processes' pages, mapped into this one. They count as reserved only where they were created.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "components/vmm_alloc/core/vm/resources.h"

namespace mmgp {

// An imported page, which needs no lock. Once the page is mapped, the mapping keeps it alive without this object.
class ForeignPage {
 public:
  ForeignPage(Driver& driver, int device, FileHandle file, Bytes size);
  ~ForeignPage() { driver_.release_page(device_, handle_); }
  ForeignPage(const ForeignPage&) = delete;
  ForeignPage& operator=(const ForeignPage&) = delete;

  PageHandle handle() const { return handle_; }
  Bytes size() const { return size_; }

 private:
  Driver& driver_;
  const int device_;
  PageHandle handle_{};
  const Bytes size_;
};

struct ForeignBlock {
  std::deque<ForeignPage> pages;
  Bytes lead = 0;  // Where the block starts in its first page.
};

class Imports {
 public:
  explicit Imports(Resources& resources) : resources_(resources) {}

  Address add(const ForeignBlock& block);
  void retire(Address address);
  bool has_retired() const { return !retired_.empty(); }
  // Unmaps the closed imports. The device must be idle.
  void drop_retired() { retired_.clear(); }

 private:
  using Mappings = std::vector<std::unique_ptr<Mapping>>;

  Resources& resources_;
  std::map<Address, Mappings> open_;
  std::vector<Mappings> retired_;
};

}  // namespace mmgp
