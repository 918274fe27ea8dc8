#include "components/vmm_alloc/core/graphs/output_plans.h"

#include <stdexcept>

namespace mmgp {
namespace {

constexpr Bytes kGeneratorState = 8;

}  // namespace

Serial OutputPlans::open(PoolId pool) {
  state_.retain_pool(pool, nullptr);
  plans_.try_emplace(++last_serial_, pool);
  return last_serial_;
}

void OutputPlans::bind(Serial plan, Address address) {
  Block& block = state_.find(address);
  if (block.pool->id.kind == PoolKind::kPrivatePlain) {
    throw std::invalid_argument("OutputPlan.bind() cannot take a tensor that was made inside plain_allocations().");
  }
  if (block.pool->id != at(plan).pool()) throw std::invalid_argument("this tensor is not in the plan's pool");
  if (at(plan).bind(address, block.requested)) ++block.owners;
}

OutputPlan OutputPlans::close(Serial plan) {
  OutputPlan closed = std::move(at(plan));
  plans_.erase(plan);
  return closed;
}

void OutputPlans::note_capture(PoolId pool) {
  for (auto& [serial, plan] : plans_) {
    if (plan.concerns(pool)) plan.restart();
  }
}

Block* OutputPlans::take_output(const Pool& pool, Bytes requested, StreamRef stream) {
  for (const auto& [serial, plan] : plans_) {
    const auto output = plan.concerns(pool.id) ? plan.next_output(requested) : std::nullopt;
    if (!output) continue;
    Block& block = state_.find(*output);
    // The output lies in the bytes of an input, and that input is still alive.
    if (pool.heap.loans().is_in_closed_loan(block.extent.place)) continue;
    // PyTorch makes its generators' state just before a capture, and writes to it at each replay.
    if (requested <= kGeneratorState && !ScopedStream(state_.streams, stream).timeline().known_to_capture()) continue;
    ++block.owners;
    return &block;
  }
  return nullptr;
}

void OutputPlans::note_allocation(PoolId pool, Bytes requested, Address address) {
  for (auto& [serial, plan] : plans_) {
    plan.concerns(pool) ? plan.note_allocation(requested, address) : plan.forget(address);
  }
}

OutputPlan& OutputPlans::at(Serial plan) {
  const auto found = plans_.find(plan);
  if (found == plans_.end()) throw std::invalid_argument("this plan is closed");
  return found->second;
}

}  // namespace mmgp
