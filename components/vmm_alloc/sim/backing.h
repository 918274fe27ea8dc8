// Real bytes behind a simulated GPU's addresses, out of the host's shared memory. Its caller has checked each request.
#pragma once

#include <optional>

#include "components/vmm_alloc/driver/driver.h"

namespace mmgp::sim {

class Backing {
 public:
  // Where a page's bytes are.
  struct Store {
    FileHandle file = kNoFile;
    Bytes offset = 0;
    Bytes size = 0;
  };

  explicit Backing(Bytes granule);
  ~Backing();  // NOLINT(performance-trivially-destructible): not on Linux.
  Backing(const Backing&) = delete;
  Backing& operator=(const Backing&) = delete;

  std::optional<Address> reserve(Bytes size) const;
  static void unreserve(Range range);
  // `physical` is the number of the page's first physical byte, which no other page has had.
  Store create(Bytes physical, Bytes size) const;
  void destroy(const Store& store) const;
  // For `map`, `grant` and `unmap`, `range` is exactly one mapping.
  static void map(Range range, const Store& store);
  static void grant(Range range);
  static void unmap(Range range);

  Status export_page(const Store& store, FileHandle* file) const;
  std::optional<Store> import_page(FileHandle file) const;

 private:
  Bytes granule_;
  FileHandle file_ = kNoFile;  // On Linux, this one file holds all pages.
};

}  // namespace mmgp::sim
