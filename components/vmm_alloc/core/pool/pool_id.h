// The kinds of pools, and their names.
#pragma once

#include <cstdint>
#include <tuple>

namespace mmgp {

// A device's pools are visited in this order.
enum class PoolKind : std::uint8_t {
  kMain,
  kPrivate,       // A CUDA graph's pool or a MemPool.
  kPrivatePlain,  // The cudaMalloc-backed blocks that belong to a private pool. It lives as long as that pool.
  kRegion,        // The tensors of one region, which sleep and wake together.
  kDriverSpill,   // Blocks that were spilled whole, to ordinary allocations that the driver oversubscribes.
  kRamSpill,      // Blocks that were spilled whole to pinned RAM.
  kPlain,         // The other cudaMalloc-backed blocks.
};

struct PoolId {
  // The pool that PyTorch means by these two numbers.
  static constexpr PoolId named(std::uint64_t first, std::uint64_t second) {
    return {first == 0 && second == 0 ? PoolKind::kMain : PoolKind::kPrivate, first, second};
  }
  static constexpr PoolId of_region(std::uint64_t region) { return {PoolKind::kRegion, region, 0}; }

  // Whether PyTorch knows the pool as a private one. The allocator makes all other kinds for itself.
  constexpr bool is_private() const { return kind == PoolKind::kPrivate || kind == PoolKind::kPrivatePlain; }
  // The pool of a private pool's cudaMalloc-backed blocks. For any other pool, it is that pool itself.
  constexpr PoolId plain_part() const { return {is_private() ? PoolKind::kPrivatePlain : kind, first, second}; }

  friend constexpr bool operator==(const PoolId& one, const PoolId& other) {
    return one.kind == other.kind && one.first == other.first && one.second == other.second;
  }
  friend constexpr bool operator!=(const PoolId& one, const PoolId& other) { return !(one == other); }
  friend constexpr bool operator<(const PoolId& one, const PoolId& other) {
    return std::tie(one.kind, one.first, one.second) < std::tie(other.kind, other.first, other.second);
  }

  PoolKind kind = PoolKind::kMain;
  // These tell the pools of one kind apart.
  std::uint64_t first = 0;
  std::uint64_t second = 0;
};

constexpr PoolId kMainPool{PoolKind::kMain};
constexpr PoolId kPlainPool{PoolKind::kPlain};
constexpr PoolId kRamSpillPool{PoolKind::kRamSpill};
constexpr PoolId kDriverSpillPool{PoolKind::kDriverSpill};

}  // namespace mmgp
