#include "components/vmm_alloc/core/imports.h"

#include "components/vmm_alloc/core/errors.h"

namespace mmgp {

ForeignPage::ForeignPage(Driver& driver, int device, FileHandle file, Bytes size)
    : driver_(driver), device_(device), size_(size) {
  check(driver, driver.import_page(device, file, &handle_), "import another process's page");
}

Address Imports::add(const ForeignBlock& block) {
  Bytes size = 0;
  for (const ForeignPage& page : block.pages) size += page.size();
  AddressSpace& space = resources_.view_space();
  const Range range = Range::of(space.find_gap(size), size);
  Mappings mappings;
  Address at = range.begin;
  for (const ForeignPage& page : block.pages) {
    mappings.push_back(std::make_unique<Mapping>(resources_, space, Range::of(at, page.size()), page.handle()));
    at = at + page.size();
  }
  resources_.grant_access(range);
  open_[range.begin + block.lead] = std::move(mappings);
  return range.begin + block.lead;
}

void Imports::retire(Address address) {
  auto found = open_.extract(address);
  if (!found) throw std::invalid_argument("no other process's block is open at this address");
  retired_.push_back(std::move(found.mapped()));
}

}  // namespace mmgp
