#include "components/vmm_alloc/torch/snapshots.h"

namespace mmgp::binding {
namespace {

// A snapshot's segment is a run of pieces that touch and belong together. A block in an alias mapping is listed at that
// address and not at its primary one, so that blocks tile their segments and no byte appears twice.
bool continues(const mmgp_piece& last, const mmgp_piece& next) {
  return last.address + last.size == next.address && last.whole_address == next.whole_address &&
         last.stream.handle == next.stream.handle && to_torch(last.pool) == to_torch(next.pool);
}

torch_api::SegmentInfo segment_at(const mmgp_piece& first) {
  torch_api::SegmentInfo segment;
  segment.device = static_cast<c10::DeviceIndex>(first.stream.device);
  segment.address = first.address;
  segment.stream = stream_at(first.stream.handle);
  segment.owner_private_pool_id = to_torch(first.pool);
  segment.is_large = first.container != MMGP_IN_SLAB;
  segment.is_expandable = first.container != MMGP_IN_SEGMENT;
#if MMGP_TORCH_AT_LEAST(11)
  if (first.container == MMGP_IN_SEGMENT) segment.registration_counter = static_cast<std::int32_t>(first.serial);
#endif
  return segment;
}

void append(torch_api::SegmentInfo& segment, const mmgp_piece& piece, History::Context context) {
  torch_api::BlockInfo& block = segment.blocks.emplace_back();
  block.size = piece.size;
  block.requested_size = piece.requested;
  block.allocated = piece.state == MMGP_ALLOCATED;
  block.active = piece.state != MMGP_FREE;
  block.context_when_allocated = std::move(context);
  segment.total_size += block.size;
  segment.requested_size += block.requested_size;
  segment.allocated_size += block.allocated ? block.size : 0;
  segment.active_size += block.active ? block.size : 0;
}

}  // namespace

torch_api::SnapshotInfo take_snapshot(BackendState& state, PoolId pool, bool include_traces) {
  const History::Call call(state.history, History::When::ALL);
  torch_api::SnapshotInfo result{};
  // As under PyTorch's allocator, a snapshot's own entry shows only in later ones.
  state.history.copy_to(result, state.device_count, include_traces);
  for (int device = 0; device < state.device_count; ++device) {
    std::optional<mmgp_piece> last;
    std::size_t active = 0;
    for (const mmgp_piece& piece : listed(mmgp_list_pieces, state.core, device)) {
      if (pool != PoolId{0, 0} && to_torch(piece.pool) != pool) continue;
      if (!last || !continues(*last, piece)) result.segments.push_back(segment_at(piece));
      append(result.segments.back(), piece,
             piece.state == MMGP_FREE ? nullptr : state.history.context_of(piece.address));
      active += piece.state == MMGP_FREE ? 0 : piece.size;
      last = piece;
    }
    state.history.note(torch_api::TraceEntry::SNAPSHOT, 0, active, {0, device, 1}, to_c(pool));
  }
  state.earlier.add_to(result, pool, include_traces);
  result.config_metadata.max_split_size = SIZE_MAX;
  result.config_metadata.last_allocator_settings = settings_in_force();
  result.config_metadata.pinned_num_register_threads = torch_api::CUDAAllocatorConfig::pinned_num_register_threads();
  result.config_metadata.pinned_use_host_register = torch_api::CUDAAllocatorConfig::pinned_use_cuda_host_register();
  return result;
}

#if MMGP_TORCH_AT_LEAST(12)
std::shared_ptr<c10::GatheredContext> context_of_block(BackendState& state, const void* pointer) {
  for (int device = 0; device < state.device_count; ++device) {
    for (const mmgp_piece& piece : listed(mmgp_list_pieces, state.core, device)) {
      const bool inside = piece.address <= number(pointer) && number(pointer) < piece.address + piece.size;
      if (inside && piece.state != MMGP_FREE) return state.history.context_of(piece.address);
    }
  }
  return state.earlier.is_native() ? state.earlier.get().getContextForPointer(pointer) : nullptr;
}
#endif

#if MMGP_TORCH_AT_LEAST(14)
void annotate_block(BackendState& state, const void* pointer, const std::string& metadata) {
  if (state.is_earlier(pointer)) return state.earlier.get().annotateMemory(pointer, metadata);
  mmgp_piece block;
  check(mmgp_find_block(state.core, number(pointer), &block));
  const History::Call call(state.history, History::When::ALLOC);
  std::string outer = std::exchange(History::labels().metadata, metadata);
  state.history.note(torch_api::TraceEntry::ANNOTATE, block.address, block.requested, block.stream, block.pool);
  History::labels().metadata = std::move(outer);
}
#endif

}  // namespace mmgp::binding
