// A device's part in sharing blocks between processes.
#include "components/vmm_alloc/core/device.h"
#include "components/vmm_alloc/core/errors.h"

namespace mmgp {

std::uint64_t Device::mark_shared(Address address, std::uint64_t secret) {
  const std::lock_guard lock(mutex_);
  Block& block = find(address);
  if (block.secret != 0) return block.secret;
  try {
    export_page(block, 0);  // The sender hears of a refusal, and not only the receiver.
  } catch (const DriverError& error) {
    throw std::runtime_error(std::string(error.what()) +
                             ". Tensors made in mmgp.plain_allocations() need no such call");
  }
  return block.secret = secret;
}

Device::ExportedPage Device::export_page(Address address, std::uint64_t secret, Bytes offset) {
  const std::lock_guard lock(mutex_);
  const Block* block = blocks_.find(address);
  if (!block || secret == 0 || block->secret != secret || offset >= block->size()) {
    throw std::invalid_argument("that tensor has been freed");
  }
  return export_page(*block, offset);
}

Address Device::open_import(const ForeignBlock& block) {
  const std::lock_guard lock(mutex_);
  return imports_.add(block);
}

void Device::close_import(Address address) {
  const std::lock_guard lock(mutex_);
  imports_.retire(address);
  synchronize();
}

Device::ExportedPage Device::export_page(const Block& block, Bytes offset) {
  Address home{};
  Place{Range::of(block.address() + offset, 1), block.view()}.for_each_home([&](Range byte) { home = byte.begin; });
  const Pages& pages = block.pool->heap.pages();
  FileHandle file = kNoFile;
  Driver& driver = resources_.driver();
  check(driver, driver.export_page(resources_.device(), pages.physical_at(home).handle(), &file), "export a page");
  return {os::File(file), pages.page_at(home).size(), home - pages.page_at(home).begin};
}

}  // namespace mmgp
