#include "components/vmm_alloc/ledger/attribution.h"

#include <algorithm>
#include <utility>

namespace mmgp {
namespace {

constexpr std::size_t kNodesKept = 1 << 17;
// Views make nodes and allocate nothing. Up to this many take the origin of the operator that follows them.
constexpr std::uint64_t kMostNodesAtOnce = 64;
// The node that adds to a weight's gradient has this number, and no forward operator.
constexpr std::uint64_t kAccumulator = ~std::uint64_t{0};

struct LastLook {
  std::uint64_t next_node = 0;
  std::uint64_t activation_key = 0;
  bool had_grad_mode = false;
};
thread_local LastLook last_look;
std::atomic<bool> has_run_backward{false};

Autograd probe_autograd(Bytes size) {
  Autograd state{};
  if (const auto probe = Attribution::probe.load(std::memory_order_relaxed)) probe(size, &state);
  return state;
}

Role role_of(const Attribution::Caller& caller, const LastLook& last) {
  const Autograd& state = caller.autograd;
  const bool is_backward = state.backward != Autograd::Backward::kNone;
  // An operator makes its node before its results. Its later results have the stack of its first.
  const bool has_node = caller.new_nodes > 0 || caller.key.hash == last.activation_key;
  // Checkpointing runs modules again within the backward pass.
  if (state.context == Autograd::Context::kOperator && has_node && (!is_backward || caller.key.inner)) {
    return Role::kActivation;
  }
  if (is_backward) return state.backward == Autograd::Backward::kGradient ? Role::kGradient : Role::kBackward;
  // A Function's forward hides whether its caller has grad mode on.
  const bool may_train = last.had_grad_mode || has_run_backward.load(std::memory_order_relaxed);
  return state.context == Autograd::Context::kFunction && may_train ? Role::kActivation : Role::kUnknown;
}

}  // namespace

Attribution::Caller Attribution::look_at_caller(Bytes size) {
  LastLook& last = last_look;
  Caller caller{Origins::key_of_caller(), Role::kUnknown, probe_autograd(size), 0};
  const Autograd& state = caller.autograd;
  caller.new_nodes = excess(state.next_node, std::exchange(last.next_node, state.next_node));
  caller.role = role_of(caller, last);
  last.activation_key = caller.role == Role::kActivation ? caller.key.hash : 0;
  if (state.context != Autograd::Context::kFunction) last.had_grad_mode = state.context != Autograd::Context::kNoGrad;
  if (state.backward != Autograd::Backward::kNone) has_run_backward.store(true, std::memory_order_relaxed);
  return caller;
}

bool Attribution::is_in_backward() { return probe_autograd(0).backward != Autograd::Backward::kNone; }

OriginId Attribution::origin_of(const Caller& caller, std::size_t capacity) {
  const Autograd& state = caller.autograd;
  if (caller.role == Role::kGradient || caller.role == Role::kBackward) {
    // The accumulator runs straight after the node that has made its gradient.
    if (state.node != kAccumulator) {
      const Node& node = slot_of(state.node_thread, state.node);
      last_forward_ = node.thread == state.node_thread && node.number == state.node ? node.origin : Origins::kOverflow;
    }
    if (last_forward_ != Origins::kOverflow) return origins.variant_of(last_forward_, caller.role);
  }
  const OriginId origin = origins.of_caller(caller.key, caller.role, capacity);
  if (caller.role == Role::kActivation) {
    for (std::uint64_t back = 1; back <= std::min(caller.new_nodes, kMostNodesAtOnce); ++back) {
      slot_of(state.thread, state.next_node - back) = {state.thread, state.next_node - back, origin};
    }
  }
  return origin;
}

Attribution::Node& Attribution::slot_of(std::uint64_t thread, std::uint64_t number) {
  std::vector<Node>& ring = nodes_[thread % nodes_.size()];
  if (ring.empty()) ring.resize(kNodesKept);
  return ring[number % kNodesKept];
}

}  // namespace mmgp
