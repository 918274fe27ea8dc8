#include "components/vmm_alloc/core/ipc/exports.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

std::uint64_t Exports::add(const Block& block, const Pages& pages, std::uint64_t secret) {
  const Lock lock(mutex_);
  if (const auto known = entries_.find(block.address()); known != entries_.end()) return known->second.secret;
  Entry entry{secret, 0, {}};
  entry.lead =
      block.place().for_each_page(pages, [&](Range, const PhysicalPage* physical) { entry.pages.push_back(physical); });
  try {
    export_page(entry, 0);  // This trial lets the sender hear of a refusal, and not only the receiver.
  } catch (const DriverError& error) {
    throw std::runtime_error(std::string(error.what()) +
                             ". Tensors made in mmgp.plain_allocations() need no such call");
  }
  entries_[block.address()] = std::move(entry);
  return secret;
}

void Exports::remove(Address address) {
  const Lock lock(mutex_);
  entries_.erase(address);
}

Exports::Page Exports::page_of(Address address, std::uint64_t secret, Bytes offset) {
  const Lock lock(mutex_);
  const auto found = entries_.find(address);
  if (found == entries_.end() || found->second.secret != secret)
    throw std::invalid_argument("that tensor has been freed");
  return export_page(found->second, offset);
}

Exports::Page Exports::export_page(const Entry& entry, Bytes offset) {
  offset += entry.lead;
  for (const PhysicalPage* page : entry.pages) {
    if (offset < page->size()) {
      FileHandle file = kNoFile;
      check(driver_, driver_.export_page(device_, page->handle(), &file), "export a page");
      return {os::File(file), page->size(), offset};
    }
    offset -= page->size();
  }
  throw std::invalid_argument("that tensor is smaller than its handle says");
}

}  // namespace mmgp
