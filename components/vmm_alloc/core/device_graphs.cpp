// What a device does for code that captures graphs: routes, warm-ups and output plans.
#include "components/vmm_alloc/core/device.h"
#include "components/vmm_alloc/core/errors.h"

namespace mmgp {
namespace {

constexpr Bytes kGeneratorState = 8;

// A replay of a dead pool's last graph may still be running there.
bool has_leftovers(const Pool& pool) { return !is_built_in(pool.id) && pool.is_dead() && !pool.is_empty(); }

}  // namespace

void Device::open_route(Route route) {
  const std::lock_guard lock(mutex_);
  if (Pool* pool = pools_.find(route.pool)) {
    // Replays leave no trace in any timeline, and may still run when a warm-up begins. And a capture may use a
    // warm-up's bytes on another stream only once they are idle.
    const bool after_replays = route.warmup && pool->heap.keeps_views();
    if (has_leftovers(*pool) || after_replays || (route.for_capture && pool->warmups > 0)) synchronize();
    pool->heap.close_loans();
  }
  for (auto& [serial, plan] : plans_) {
    if (route.for_capture && plan.concerns(route.pool)) plan.restart();
  }
  // Its stream is then asked before any wait for the device, even while the route counts as abandoned.
  if (route.origin) Streams::Named(streams_, {resources_.device(), *route.origin, true});
  std::unique_lock announcing(captures_.announcing);
  pools_.open(std::move(route));
  announcing.unlock();
  update_levels();
}

void Device::retain_pool(PoolId id, std::shared_ptr<SegmentSource> source) {
  const std::lock_guard lock(mutex_);
  retain(id, std::move(source));
}

Device::Serial Device::open_plan(PoolId pool) {
  const std::lock_guard lock(mutex_);
  retain(pool, nullptr);
  plans_.try_emplace(++last_serial_, pool);
  return last_serial_;
}

void Device::bind_output(Serial plan, Address address) {
  const std::lock_guard lock(mutex_);
  Block& block = find(address);
  if (block.pool->id != plan_at(plan).pool()) throw std::invalid_argument("this tensor is not in the plan's pool");
  if (plan_at(plan).bind(address, block.requested)) ++block.owners;
}

void Device::close_plan(Serial plan) {
  const std::lock_guard lock(mutex_);
  const PoolId pool = plan_at(plan).pool();
  for (const Address output : plan_at(plan).outputs()) disown(find(output));
  plans_.erase(plan);
  pools_.release(pool);
}

void Device::retain(PoolId id, std::shared_ptr<SegmentSource> source) {
  const Pool* pool = pools_.find(id);
  if (pool && has_leftovers(*pool)) synchronize();
  pools_.retain(id, std::move(source));
}

OutputPlan& Device::plan_at(Serial plan) {
  const auto found = plans_.find(plan);
  if (found == plans_.end()) throw std::invalid_argument("this plan is closed");
  return found->second;
}

std::optional<Receipt> Device::planned_output(const Pool& pool, Bytes requested, StreamRef stream) {
  for (const auto& [serial, plan] : plans_) {
    const auto output = plan.concerns(pool.id) ? plan.next_output(requested) : std::nullopt;
    if (!output) continue;
    Block& block = find(*output);
    // The input whose bytes it has is not dead yet.
    if (pool.heap.in_closed_loan(block.extent.place)) continue;
    // PyTorch makes its generators' state just before a capture, and writes to it at each replay.
    if (requested <= kGeneratorState && !Streams::Named(streams_, stream).timeline().known_to_capture()) continue;
    ++block.owners;
    return receipt(pool, block.extent.place.range);
  }
  return std::nullopt;
}

}  // namespace mmgp
