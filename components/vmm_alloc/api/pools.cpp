// The C ABI's functions for pools, and for looking into the allocator.
#include "components/vmm_alloc/api/boundary.h"

using namespace mmgp;
using namespace mmgp::api;

namespace {

static_assert(MMGP_AWAITING_STREAMS == static_cast<int>(BlockInfo::State::kAwaitingStreams));
static_assert(MMGP_IN_SEGMENT == static_cast<int>(BlockInfo::Container::kSegment));
static_assert(MMGP_PAGES_UNMAPPED == static_cast<int>(Change::Kind::kUnmapped));

mmgp_pool c_pool(PoolId id) { return id.is_private() ? mmgp_pool{id.first, id.second} : mmgp_pool{0, 0}; }

mmgp_stream c_stream(StreamRef stream) {
  return {static_cast<uint64_t>(stream.handle), stream.device, stream.permanent ? 1 : 0};
}

mmgp_piece c_piece(const BlockInfo& from) {
  mmgp_piece to{};
  to.address = raw(from.range.begin);
  to.size = from.range.size();
  to.requested = from.requested;
  to.whole_address = raw(from.whole.begin);
  to.whole_size = from.whole.size();
  to.serial = from.serial;
  to.stream = c_stream(from.stream);
  to.pool = c_pool(from.pool);
  to.state = static_cast<mmgp_state>(from.state);
  to.container = static_cast<mmgp_container>(from.container);
  return to;
}

std::shared_ptr<SegmentSource> adopt(const mmgp_source& source) {
  const std::shared_ptr<void> context(source.context, source.drop);
  return std::make_shared<SegmentSource>(
      SegmentSource{[context, allocate = checked_callback(source.allocate)](Bytes size, StreamHandle stream) {
                      return Address{allocate(context.get(), size, static_cast<uint64_t>(stream))};
                    },
                    [context, free = source.free](Address address) { free(context.get(), raw(address)); }});
}

template <class Action>
mmgp_result with_pools(mmgp_allocator* allocator, int device, Action action) {
  return with_core(allocator, [&](Allocator& core) { core.device(device).with_pools(action); });
}

}  // namespace

mmgp_result mmgp_allocate_at(mmgp_allocator* allocator, uint64_t address, uint64_t size, mmgp_stream stream,
                             const mmgp_pool* pool, mmgp_receipt* receipt) {
  return with_core(allocator, [&](Allocator& core) {
    const auto id = pool ? std::optional(from_c(*pool)) : std::nullopt;
    *receipt = to_c(core.device(stream.device).allocate_at(Address{address}, size, from_c(stream), id));
  });
}

mmgp_result mmgp_retain_pool(mmgp_allocator* allocator, int32_t device, mmgp_pool pool, const mmgp_source* source) {
  return with_core(allocator, [&](Allocator& core) {
    const auto adopted = source ? adopt(*source) : nullptr;
    core.device(device).call(&DeviceState::retain_pool, from_c(pool), adopted);
  });
}

// Destructors call mmgp_release_pool and mmgp_empty_pool, so in a forked child both do nothing, like a free.
mmgp_result mmgp_release_pool(mmgp_allocator* allocator, int32_t device, mmgp_pool pool) {
  if (allocator && allocator->orphaned()) return MMGP_OK;
  return with_pools(allocator, device, [&](Pools& pools) { pools.release(from_c(pool)); });
}

mmgp_result mmgp_empty_pool(mmgp_allocator* allocator, mmgp_pool pool) {
  if (allocator && allocator->winding_down()) return MMGP_OK;
  return with_core(allocator, [&](Allocator& core) { core.empty_cache(from_c(pool)); });
}

mmgp_result mmgp_open_route(mmgp_allocator* allocator, int32_t device, mmgp_pool pool, mmgp_route route) {
  return with_core(allocator, [&](Allocator& core) {
    const std::shared_ptr<void> context(route.context, route.drop);
    const auto takes = [context, ask = checked_callback(route.takes)](StreamHandle stream) {
      return ask(context.get(), static_cast<uint64_t>(stream)) != 0;
    };
    const StreamHandle own{route.stream.handle};
    const auto origin = route.stream.permanent ? std::optional(own) : std::nullopt;
    const bool capturing = route.for_capture != 0 || is_capturing(core.driver(), device, own);
    core.device(device).open_route({from_c(pool), takes, capturing, origin});
  });
}

mmgp_result mmgp_close_route(mmgp_allocator* allocator, int32_t device, mmgp_pool pool) {
  return with_pools(allocator, device, [&](Pools& pools) { pools.close(from_c(pool)); });
}

mmgp_result mmgp_set_pool_lends(mmgp_allocator* allocator, int32_t device, mmgp_pool pool, int32_t lends) {
  if (allocator && allocator->orphaned()) return MMGP_OK;
  return with_pools(allocator, device, [&](Pools& pools) { pools.at(from_c(pool)).is_fallback = lends != 0; });
}

mmgp_result mmgp_forbid_splitting(mmgp_allocator* allocator, int32_t device, mmgp_pool pool) {
  return with_pools(allocator, device, [&](Pools& pools) { pools.forbid_splitting(from_c(pool)); });
}

mmgp_result mmgp_list_pools(mmgp_allocator* allocator, int32_t device, void (*visit)(void*, const mmgp_pool_info*),
                            void* context) {
  return with_core(allocator, [&](Allocator& core) {
    std::vector<mmgp_pool_info> all;
    const auto note = [&](const Pool& pool) {
      const int users = pool.id.kind == PoolKind::kPrivate ? pool.users : 0;
      if (pool.id.is_private()) all.push_back({c_pool(pool.id), static_cast<uint64_t>(users), to_c(pool.reserved)});
    };
    if (Device* used = core.device_if_used(device)) used->with_pools([&](Pools& pools) { pools.for_each(note); });
    for (const mmgp_pool_info& info : all) {
      visit(context, &info);
      check_callback();
    }
  });
}

mmgp_result mmgp_list_pieces(mmgp_allocator* allocator, int32_t device, void (*visit)(void*, const mmgp_piece*),
                             void* context) {
  return with_core(allocator, [&](Allocator& core) {
    Device* used = core.device_if_used(device);
    for (const BlockInfo& piece : used ? used->call(&Reports::all_blocks) : std::vector<BlockInfo>{}) {
      const mmgp_piece converted = c_piece(piece);
      visit(context, &converted);
      check_callback();
    }
  });
}

mmgp_result mmgp_find_block(mmgp_allocator* allocator, uint64_t address, mmgp_piece* block) {
  return with_core(allocator, [&](Allocator& core) {
    const auto found = core.block_at(Address{address});
    if (!found) throw std::invalid_argument("no live allocation starts at this address");
    *block = c_piece(*found);
  });
}

mmgp_result mmgp_set_observer(mmgp_allocator* allocator, mmgp_observer observer, void* context) {
  const auto tell = [observer, context](const Change& from) {
    const auto kind = static_cast<mmgp_change_kind>(from.kind);
    const mmgp_change change{raw(from.address), from.size, c_stream(from.stream), c_pool(from.pool), kind};
    observer(context, &change);
  };
  return with_core(allocator, [&](Allocator&) {
    allocator->change_watchers([&](Watchers& all) { all.binding = observer ? Observer(tell) : Observer(); });
  });
}
