// The C ABI's functions for sharing blocks between processes.
#include "components/vmm_alloc/api/boundary.h"

using namespace mmgp;
using namespace mmgp::api;

mmgp_result mmgp_share(mmgp_allocator* allocator, uint64_t address, mmgp_shared* shared) {
  return with_core(allocator, [&](Allocator&) {
    const Sharing::Share share = allocator->sharing.share(Address{address});
    MMGP_CHECK(share.handle.size() <= sizeof shared->handle);
    shared->size = share.handle.copy(shared->handle, sizeof shared->handle);
    shared->offset = share.offset;
  });
}

int32_t mmgp_is_ticket(const char* handle, uint64_t size) { return Sharing::is_ticket({handle, size}) ? 1 : 0; }

mmgp_result mmgp_open_ticket(mmgp_allocator* allocator, int32_t device, const char* ticket, uint64_t size,
                             uint64_t* address) {
  return with_core(allocator, [&](Allocator&) { *address = raw(allocator->sharing.open(device, {ticket, size})); });
}

mmgp_result mmgp_close_ticket(mmgp_allocator* allocator, int32_t device, uint64_t address) {
  if (allocator && allocator->winding_down()) return MMGP_OK;
  return with_core(allocator,
                   [&](Allocator& core) { core.device(device).call(&SharedBlocks::close_import, Address{address}); });
}

mmgp_result mmgp_grant_peer(mmgp_allocator* allocator, int32_t device, int32_t accessor) {
  return with_core(allocator, [&](Allocator& core) { core.device(device).add_peer(accessor, true); });
}
