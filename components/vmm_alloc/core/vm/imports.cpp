#include "components/vmm_alloc/core/vm/imports.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

ForeignPage::ForeignPage(Driver& driver, int device, FileHandle file, Bytes size)
    : driver_(driver), device_(device), size_(size) {
  check(driver, driver.import_page(device, file, &handle_), "import another process's page");
}

Address Imports::add(const ForeignBlock& block) {
  std::vector<std::pair<PageHandle, Bytes>> pages;
  pages.reserve(block.pages.size());
  for (const ForeignPage& page : block.pages) pages.emplace_back(page.handle(), page.size());
  Mappings mappings = resources_.map_side_by_side(pages);
  const Address address = mappings.front()->range().begin + block.lead;
  open_[address] = std::move(mappings);
  return address;
}

void Imports::retire(Address address) {
  auto found = open_.extract(address);
  if (!found) throw std::invalid_argument("no other process's block is open at this address");
  retired_.push_back(std::move(found.mapped()));
}

}  // namespace mmgp
