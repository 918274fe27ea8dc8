// The live blocks, by address: a hash table with the blocks in it, so that the cached path never calls malloc.
#pragma once

#include <utility>
#include <vector>

#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/core/pool/block.h"

namespace mmgp {

// Adding or removing a block moves others.
class BlockTable {
 public:
  std::size_t size() const { return size_; }

  Block* find(Address address) {
    Block& block = slots_[slot_for(address)];
    return is_vacant(block) ? nullptr : &block;
  }

  Block& add(const Extent& extent, Pool& pool, Arena& arena, Bytes requested) {
    if (kSlotsPerBlock * size_ >= slots_.size()) grow();
    Block& block = slots_[slot_for(extent.place.range.begin)];
    MMGP_CHECK(is_vacant(block));
    block.extent = extent;
    block.pool = &pool;
    block.arena = &arena;
    block.requested = requested;
    block.other_streams.clear();
    block.shared = false;
    block.loans = 0;
    block.birth.kind = 0;
    block.owners = 1;
    ++size_;
    return block;
  }

  // Pulls up the blocks that had to step over this one, so that no search meets a gap too early.
  void remove(Block& block) {
    auto gap = static_cast<std::size_t>(&block - slots_.data());
    for (std::size_t at = wrap(gap + 1); !is_vacant(slots_[at]); at = wrap(at + 1)) {
      if (wrap(at - first_slot(slots_[at].address())) < wrap(at - gap)) continue;
      slots_[gap] = std::move(slots_[at]);
      gap = at;
    }
    slots_[gap].arena = nullptr;
    --size_;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Block& block : slots_) {
      if (!is_vacant(block)) visit(block);
    }
  }

 private:
  static constexpr std::size_t kSlotsPerBlock = 3;

  static bool is_vacant(const Block& block) { return block.arena == nullptr; }
  std::size_t wrap(std::size_t slot) const { return slot & mask_; }
  std::size_t first_slot(Address address) const { return wrap(raw(address) / kAlignment * 0x9E3779B97F4A7C15 >> 32); }

  std::size_t slot_for(Address address) const {
    std::size_t at = first_slot(address);
    while (!is_vacant(slots_[at]) && slots_[at].address() != address) at = wrap(at + 1);
    return at;
  }

  void grow() {
    std::vector<Block> old = std::exchange(slots_, std::vector<Block>(2 * slots_.size()));
    mask_ = slots_.size() - 1;
    for (Block& block : old) {
      if (!is_vacant(block)) slots_[slot_for(block.address())] = std::move(block);
    }
  }

  std::size_t mask_ = 255;
  std::vector<Block> slots_{mask_ + 1};
  std::size_t size_ = 0;
};

}  // namespace mmgp
