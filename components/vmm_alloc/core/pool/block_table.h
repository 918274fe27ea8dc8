// The live blocks, by address.
#pragma once

#include "components/vmm_alloc/core/common/address_table.h"
#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/core/pool/block.h"

namespace mmgp {

class BlockTable : public AddressTable<Block> {
 public:
  Block& add(const Extent& extent, Pool& pool, Arena& arena, Bytes requested) {
    Block& block = slot_to_fill(extent.place.range.begin);
    MMGP_CHECK(block.is_vacant());
    block.extent = extent;
    block.pool = &pool;
    block.arena = &arena;
    block.requested = requested;
    block.other_streams.clear();
    block.shared = false;
    block.loans = 0;
    block.birth.kind = 0;
    block.owners = 1;
    return block;
  }
};

}  // namespace mmgp
