#include "components/vmm_alloc/torch/private_pools.h"

namespace mmgp::binding {
namespace {

struct Checkpoint final : torch_api::AllocatorState {
  PoolId pool;
  std::vector<mmgp_piece> blocks;
};

template <class Context>
void drop(void* context) {
  delete static_cast<Context*>(context);
}

mmgp_source source_of(UserAllocator allocator) {
  const auto allocate = [](void* context, std::uint64_t size, std::uint64_t /*stream*/) -> std::uint64_t {
    return shielded([&]() -> std::uint64_t {
      try {
        return number((*static_cast<UserAllocator*>(context))->raw_alloc(size));
      } catch (const c10::OutOfMemoryError&) {
        return 0;
      }
    });
  };
  const auto free = [](void* context, std::uint64_t address) {
    try {
      (*static_cast<UserAllocator*>(context))->raw_delete(pointer_to(address));
    } catch (const std::exception& error) {
      std::fprintf(stderr, "mmgp: a pool's allocator failed to free a segment: %s\n", error.what());
    }
  };
  return {new UserAllocator(std::move(allocator)), allocate, free, drop<UserAllocator>};
}

std::vector<mmgp_piece> live_blocks(mmgp_allocator* core, int device, PoolId pool) {
  std::vector<mmgp_piece> all = listed(mmgp_list_pieces, core, device);
  std::erase_if(all,
                [&](const mmgp_piece& each) { return each.state != MMGP_ALLOCATED || to_torch(each.pool) != pool; });
  return all;
}

// Returns the pool's number of users, or nullopt if the core cannot say, as in a forked child, where destructors still
// ask.
std::optional<int> users_of(mmgp_allocator* core, int device, PoolId pool) {
  std::pair<PoolId, int> wanted{pool, 0};
  const auto visit = [](void* context, const mmgp_pool_info* each) {
    auto& [id, users] = *static_cast<decltype(wanted)*>(context);
    if (PoolId{each->id.first, each->id.second} == id) users += static_cast<int>(each->users);
  };
  return mmgp_list_pools(core, device, visit, &wanted) == MMGP_OK ? std::optional(wanted.second) : std::nullopt;
}

}  // namespace

void PrivatePools::begin(DeviceIndex device, PoolId pool, Filter filter) {
  // A graph's filter takes only a stream that is capturing, which none is yet. Any other takes its caller's stream.
  const mmgp_stream own = current_stream(state_.checked(device));
  const bool for_capture = !filter(stream_at(own.handle));
  const auto takes = [](void* context, std::uint64_t stream) -> int32_t {
    return shielded([&] { return (*static_cast<Filter*>(context))(stream_at(stream)) ? 1 : 0; });
  };
  const bool is_earlier = state_.is_earlier(pool);
  if (UserAllocator allocator = is_earlier ? nullptr : late_allocator_of(pool)) {
    retain(device, pool, std::move(allocator));
    release(device, pool);
  }
  const std::optional<PoolId> in_core = state_.earlier_pools.open(device, pool, is_earlier, filter, for_capture);
  if (!in_core) return;
  const mmgp_result result =
      mmgp_open_route(state_.core, device, to_c(*in_core),
                      {new Filter(std::move(filter)), takes, drop<Filter>, for_capture ? 1 : 0, own});
  if (result != MMGP_OK) state_.earlier_pools.close(device, pool, is_earlier);
  check(result);
}

void PrivatePools::end(DeviceIndex device, PoolId pool) {
  const std::optional<PoolId> in_core =
      state_.earlier_pools.close(state_.checked(device), pool, state_.is_earlier(pool));
  if (in_core) check(mmgp_close_route(state_.core, device, to_c(*in_core)));
  if (in_core && *in_core != pool) check(mmgp_release_pool(state_.core, device, to_c(*in_core)));
}

void PrivatePools::release(DeviceIndex device, PoolId pool) {
  if (state_.is_earlier(pool)) {
    state_.earlier.get().releasePool(device, pool);
    return state_.earlier.note_pool_released();
  }
  check(mmgp_release_pool(state_.core, state_.checked(device), to_c(pool)));
  if (state_.earlier.is_in_use() && users_of(state_.core, device, pool) == 0)
    state_.earlier_pools.release_shadows(device, pool);
}

void PrivatePools::retain(DeviceIndex device, PoolId pool, UserAllocator allocator) {
  state_.checked(device);
  if (state_.is_earlier(pool)) return retain_pool_of(state_.earlier.get(), device, pool, std::move(allocator));
  const std::optional<mmgp_source> source = allocator ? std::optional(source_of(std::move(allocator))) : std::nullopt;
  check(mmgp_retain_pool(state_.core, device, to_c(pool), source ? &*source : nullptr));
}

int PrivatePools::use_count(DeviceIndex device, PoolId pool) {
  if (state_.is_earlier(pool)) return state_.earlier.get().getPoolUseCount(device, pool);
  return users_of(state_.core, state_.checked(device), pool).value_or(0);
}

void PrivatePools::set_use_on_oom(DeviceIndex device, PoolId pool, bool use) {
  if (state_.is_earlier(pool)) return set_lending_of(state_.earlier.get(), device, pool, use);
  check(mmgp_set_pool_lends(state_.core, state_.checked(device), to_c(pool), use ? 1 : 0));
}

void PrivatePools::forbid_splitting(DeviceIndex device, PoolId pool) {
  if (state_.is_earlier(pool)) return forbid_splitting_of(state_.earlier.get(), device, pool);
  check(mmgp_forbid_splitting(state_.core, state_.checked(device), to_c(pool)));
}

bool PrivatePools::has_only(DeviceIndex device, PoolId pool, const std::unordered_set<void*>& expected) {
  if (state_.is_earlier(pool)) return state_.earlier.get().checkPoolLiveAllocations(device, pool, expected);
  const std::vector<mmgp_piece> blocks = live_blocks(state_.core, state_.checked(device), pool);
  const auto is_expected = [&](const mmgp_piece& block) { return expected.contains(pointer_to(block.address)); };
  return blocks.size() == expected.size() && std::all_of(blocks.begin(), blocks.end(), is_expected);
}

std::shared_ptr<torch_api::AllocatorState> PrivatePools::take_checkpoint(DeviceIndex device, PoolId pool) {
  if (state_.is_earlier(pool)) return state_.earlier.get().getCheckpointState(device, pool);
  TORCH_CHECK(use_count(device, pool) > 0, "mmgp: only a private pool that is in use has checkpoints");
  auto checkpoint = std::make_shared<Checkpoint>();
  checkpoint->pool = pool;
  checkpoint->blocks = live_blocks(state_.core, device, pool);
  return checkpoint;
}

// As PyTorch expects, a block that is live both now and in the checkpoint is reported as freed and as allocated.
torch_api::CheckpointDelta PrivatePools::restore(DeviceIndex device, std::shared_ptr<torch_api::AllocatorState> state) {
  const auto* checkpoint = dynamic_cast<const Checkpoint*>(state.get());
  if (!checkpoint && state_.earlier.is_in_use()) {
    torch_api::CheckpointDelta delta = state_.earlier.get().setCheckpointPoolState(device, std::move(state));
    for (c10::DataPtr& pointer : delta.dataptrs_allocd) blocks_.adopt(pointer);
    return delta;
  }
  TORCH_CHECK(checkpoint && use_count(device, checkpoint->pool) > 0, "mmgp: this checkpoint's pool is gone");
  const History::Call call(state_.history, History::When::STATE);
  torch_api::CheckpointDelta delta;
  for (const mmgp_piece& block : live_blocks(state_.core, device, checkpoint->pool)) {
    blocks_.free(pointer_to(block.address));
    delta.ptrs_freed.push_back(pointer_to(block.address));
  }
  for (const mmgp_piece& block : checkpoint->blocks) {
    delta.dataptrs_allocd.push_back(blocks_.allocate_at(block.address, block.requested, block.stream, &block.pool));
  }
  return delta;
}

#if MMGP_TORCH_AT_LEAST(13)
c10::DataPtr PrivatePools::allocate_at(std::size_t size, void* address) {
  if (size == 0) return blocks_.allocate(0);
  if (state_.earlier_pools.takes(current_stream(current_device()))) {
    c10::DataPtr pointer = state_.earlier.get().allocateWithAddress(size, address);
    blocks_.adopt(pointer);
    return pointer;
  }
  const History::Call call(state_.history, History::When::STATE);
  return blocks_.allocate_at(number(address), size, current_stream(current_device()), nullptr);
}

void PrivatePools::note_capture_begin(DeviceIndex device) {
  ++captures_;
  if (state_.earlier.is_in_use()) state_.earlier.get().markCaptureBegin(device);
}

void PrivatePools::note_capture_end(DeviceIndex device) {
  --captures_;
  if (state_.earlier.is_in_use()) state_.earlier.get().markCaptureEnd(device);
}
#endif

#if MMGP_TORCH_AT_LEAST(16)
bool PrivatePools::is_capturing(DeviceIndex device) {
  std::int32_t capturing = 0;
  if (captures_ != 0) check(mmgp_is_capturing(state_.core, current_stream(device), &capturing));
  return capturing != 0;
}
#endif

}  // namespace mmgp::binding
