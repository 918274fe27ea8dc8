// Gives live pages other physical memory at the same addresses, at home and in every view.
//
// There is no atomic remap, so the device must be idle, and no thread may launch work on these pages. Each operation
// is done whole or not at all.
#pragma once

#include "components/vmm_alloc/core/vm/views.h"

namespace mmgp {

class Mover {
 public:
  Mover(Resources& resources, Pages& pages, Views& views);

  // Gives up every page's VRAM. With `keep`, the contents go to a backup in RAM, which stays for the next time.
  void sleep(bool keep);
  void wake();
  // Moves this page from RAM to VRAM.
  void unspill(Range page);

 private:
  class Remapping;

  void copy(Address to, Address from, Bytes size);
  void finish();

  Resources& resources_;
  Pages& pages_;
  std::multimap<Address, Mapping*> aliases_;  // The views' mappings, keyed by their pages' home addresses.
};

}  // namespace mmgp
