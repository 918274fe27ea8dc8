// The backend's private pools: those of CUDA graphs and MemPool, and the checkpoints of inductor's graph trees.
#include "components/vmm_alloc/torch/backend.h"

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

// Nothing if the core cannot say, as in a forked child, where destructors still ask.
std::optional<int> users_of(mmgp_allocator* core, int device, PoolId pool) {
  std::pair<PoolId, int> wanted{pool, 0};
  const auto visit = [](void* context, const mmgp_pool_info* each) {
    auto& [id, users] = *static_cast<decltype(wanted)*>(context);
    if (PoolId{each->id.first, each->id.second} == id) users = static_cast<int>(each->users);
  };
  return mmgp_list_pools(core, device, visit, &wanted) == MMGP_OK ? std::optional(wanted.second) : std::nullopt;
}

}  // namespace

void Backend::beginAllocateToPool(DeviceIndex device, PoolId pool, Filter filter) {
  // A graph's filter takes only a stream that is capturing, which none is yet. Any other takes its caller's stream.
  const mmgp_stream own = current_stream(checked(device));
  const bool for_capture = !filter(stream_at(own.handle));
  const auto takes = [](void* context, std::uint64_t stream) -> int32_t {
    return shielded([&] { return (*static_cast<Filter*>(context))(stream_at(stream)) ? 1 : 0; });
  };
  const bool is_earlier = is_earliers(pool);
  if (UserAllocator allocator = is_earlier ? nullptr : late_allocator_of(pool)) {
    createOrIncrefPool(device, pool, std::move(allocator));
    releasePool(device, pool);
  }
  const std::optional<PoolId> in_core = earlier_pools_.open(device, pool, is_earlier, filter, for_capture);
  if (!in_core) return;
  const mmgp_result result = mmgp_open_route(
      core_, device, to_c(*in_core), {new Filter(std::move(filter)), takes, drop<Filter>, for_capture ? 1 : 0, own});
  if (result != MMGP_OK) earlier_pools_.close(device, pool, is_earlier);
  check(result);
}

void Backend::endAllocateToPool(DeviceIndex device, PoolId pool) {
  const std::optional<PoolId> in_core = earlier_pools_.close(checked(device), pool, is_earliers(pool));
  if (in_core) check(mmgp_close_route(core_, device, to_c(*in_core)));
  if (in_core && *in_core != pool) check(mmgp_release_pool(core_, device, to_c(*in_core)));
}

void Backend::releasePool(DeviceIndex device, PoolId pool) {
  if (is_earliers(pool)) {
    earlier_.get().releasePool(device, pool);
    return earlier_.note_pool_released();
  }
  check(mmgp_release_pool(core_, checked(device), to_c(pool)));
  if (earlier_.is_in_use() && users_of(core_, device, pool) == 0) earlier_pools_.release_shadows(device, pool);
}

void Backend::createOrIncrefPool(DeviceIndex device, PoolId pool, UserAllocator allocator) {
  checked(device);
  if (is_earliers(pool)) return retain_pool_of(earlier_.get(), device, pool, std::move(allocator));
  const std::optional<mmgp_source> source = allocator ? std::optional(source_of(std::move(allocator))) : std::nullopt;
  check(mmgp_retain_pool(core_, device, to_c(pool), source ? &*source : nullptr));
}

int Backend::getPoolUseCount(DeviceIndex device, PoolId pool) {
  if (is_earliers(pool)) return earlier_.get().getPoolUseCount(device, pool);
  return users_of(core_, checked(device), pool).value_or(0);
}

void Backend::setUseOnOOM(DeviceIndex device, PoolId pool, bool use) {
  if (is_earliers(pool)) return set_lending_of(earlier_.get(), device, pool, use);
  check(mmgp_set_pool_lends(core_, checked(device), to_c(pool), use ? 1 : 0));
}

void Backend::setNoSplit(DeviceIndex device, PoolId pool) {
  if (is_earliers(pool)) return forbid_splitting_of(earlier_.get(), device, pool);
  check(mmgp_forbid_splitting(core_, checked(device), to_c(pool)));
}

bool Backend::checkPoolLiveAllocations(DeviceIndex device, PoolId pool, const std::unordered_set<void*>& expected) {
  if (is_earliers(pool)) return earlier_.get().checkPoolLiveAllocations(device, pool, expected);
  const std::vector<mmgp_piece> blocks = live_blocks(core_, checked(device), pool);
  const auto is_expected = [&](const mmgp_piece& block) { return expected.contains(pointer_to(block.address)); };
  return blocks.size() == expected.size() && std::all_of(blocks.begin(), blocks.end(), is_expected);
}

std::shared_ptr<torch_api::AllocatorState> Backend::getCheckpointState(DeviceIndex device, PoolId pool) {
  if (is_earliers(pool)) return earlier_.get().getCheckpointState(device, pool);
  TORCH_CHECK(getPoolUseCount(device, pool) > 0, "mmgp: only a private pool that is in use has checkpoints");
  auto checkpoint = std::make_shared<Checkpoint>();
  checkpoint->pool = pool;
  checkpoint->blocks = live_blocks(core_, device, pool);
  return checkpoint;
}

// As PyTorch expects, a block that is live both now and in the checkpoint is reported as freed and as allocated.
torch_api::CheckpointDelta Backend::setCheckpointPoolState(DeviceIndex device,
                                                           std::shared_ptr<torch_api::AllocatorState> state) {
  const auto* checkpoint = dynamic_cast<const Checkpoint*>(state.get());
  if (!checkpoint && earlier_.is_in_use()) {
    torch_api::CheckpointDelta delta = earlier_.get().setCheckpointPoolState(device, std::move(state));
    for (c10::DataPtr& pointer : delta.dataptrs_allocd) adopt(pointer);
    return delta;
  }
  TORCH_CHECK(checkpoint && getPoolUseCount(device, checkpoint->pool) > 0, "mmgp: this checkpoint's pool is gone");
  const History::Call call(history_, History::When::STATE);
  torch_api::CheckpointDelta delta;
  for (const mmgp_piece& block : live_blocks(core_, device, checkpoint->pool)) {
    raw_delete(pointer_to(block.address));
    delta.ptrs_freed.push_back(pointer_to(block.address));
  }
  for (const mmgp_piece& block : checkpoint->blocks) {
    delta.dataptrs_allocd.push_back(allocate_at(block.address, block.requested, block.stream, &block.pool));
  }
  return delta;
}

#if MMGP_TORCH_AT_LEAST(13)
c10::DataPtr Backend::allocateWithAddress(std::size_t size, void* address) {
  if (size == 0) return allocate(0);
  if (earlier_pools_.takes(current_stream(current_device()))) {
    c10::DataPtr pointer = earlier_.get().allocateWithAddress(size, address);
    adopt(pointer);
    return pointer;
  }
  const History::Call call(history_, History::When::STATE);
  return allocate_at(number(address), size, current_stream(current_device()), nullptr);
}

void Backend::markCaptureBegin(DeviceIndex device) {
  ++captures_;
  if (earlier_.is_in_use()) earlier_.get().markCaptureBegin(device);
}

void Backend::markCaptureEnd(DeviceIndex device) {
  --captures_;
  if (earlier_.is_in_use()) earlier_.get().markCaptureEnd(device);
}
#endif

#if MMGP_TORCH_AT_LEAST(16)
bool Backend::isCaptureContext(DeviceIndex device) {
  std::int32_t capturing = 0;
  if (captures_ != 0) check(mmgp_is_capturing(core_, current_stream(device), &capturing));
  return capturing != 0;
}
#endif

}  // namespace mmgp::binding
