// RAM that holds a page's contents while it sleeps, at an address of its own for the copies.
#pragma once

#include <optional>

#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/core/host/pinned_block.h"
#include "components/vmm_alloc/core/vm/resources.h"

namespace mmgp {

class HostBackup {
 public:
  HostBackup(Resources& resources, Bytes size) {
    if (!resources.has_ram_pages()) {
      address_ =
          block_.emplace(resources.driver(), resources.device(), resources.ram(), kRegionsOwner, size).on_device();
      return;
    }
    page_.emplace(resources, size, Residence::kHostBackup);
    address_ = resources.view_space().find_gap(size);
    resources.grant_access(mapping_.emplace(resources, resources.view_space(), address_, *page_).range());
  }

  Address address() const { return address_; }
  // Returns the page in RAM that the sleeping page's addresses can map, or null.
  const PhysicalPage* page() const { return page_ ? &*page_ : nullptr; }

 private:
  std::optional<PhysicalPage> page_;
  std::optional<Mapping> mapping_;
  std::optional<PinnedBlock> block_;
  Address address_{};
};

}  // namespace mmgp
