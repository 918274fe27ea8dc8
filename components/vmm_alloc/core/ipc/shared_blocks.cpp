#include "components/vmm_alloc/core/ipc/shared_blocks.h"

#include <stdexcept>

namespace mmgp {

std::uint64_t SharedBlocks::mark_shared(Address address, std::uint64_t secret) {
  Block& block = state_.find(address);
  if (block.pool->heap.pages().asleep()) throw std::runtime_error("a tensor in a sleeping region cannot be shared");
  secret = exports_.add(block, block.pool->heap.pages(), secret);
  block.shared = true;
  return secret;
}

Address SharedBlocks::open_import(const ForeignBlock& block) { return state_.imports.add(block); }

void SharedBlocks::close_import(Address address) {
  state_.imports.retire(address);
  state_.synchronize();
}

}  // namespace mmgp
