// RAM that holds a page's contents while it sleeps, at an address of its own for the copies.
#pragma once

#include <optional>

#include "components/vmm_alloc/core/errors.h"
#include "components/vmm_alloc/core/pinned_block.h"
#include "components/vmm_alloc/core/resources.h"

namespace mmgp {

class Standby {
 public:
  Standby(Resources& resources, Bytes size) {
    if (!resources.has_ram_pages()) {
      address_ =
          block_.emplace(resources.driver(), resources.device(), resources.ram(), kRegionsOwner, size).on_device();
      return;
    }
    page_.emplace(resources, size, Residence::kStandby);
    address_ = resources.view_space().find_gap(size);
    resources.grant_access(mapping_.emplace(resources, resources.view_space(), address_, *page_).range());
  }

  Address address() const { return address_; }
  // What the sleeping page's addresses can lead to, if anything.
  const Physical* page() const { return page_ ? &*page_ : nullptr; }

 private:
  std::optional<Physical> page_;
  std::optional<Mapping> mapping_;
  std::optional<PinnedBlock> block_;
  Address address_{};
};

}  // namespace mmgp
