// Describes the blocks in PyTorch's terms, for memory snapshots.
#pragma once

#include "components/vmm_alloc/torch/state.h"

namespace mmgp::binding {

// The pool (0, 0) stands for all pools.
torch_api::SnapshotInfo take_snapshot(BackendState& state, PoolId pool, bool include_traces);
#if MMGP_TORCH_AT_LEAST(12)
// Returns the stack that was recorded for the block that holds this address, or null.
std::shared_ptr<c10::GatheredContext> context_of_block(BackendState& state, const void* pointer);
#endif
#if MMGP_TORCH_AT_LEAST(14)
void annotate_block(BackendState& state, const void* pointer, const std::string& metadata);
#endif

}  // namespace mmgp::binding
