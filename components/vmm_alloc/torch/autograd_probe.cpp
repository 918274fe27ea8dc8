#include "components/vmm_alloc/torch/autograd_probe.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <array>

namespace mmgp::binding {
namespace {

using torch::autograd::Node;

constexpr int kMostViews = 3;  // A gradient may pass this many nodes, such as a transposition, on its way to a weight.

// The sizes of the gradients that one node makes for weights. It has no destructor, as a thread that ends may allocate.
struct GradientSizes {
  const Node* node = nullptr;
  std::uint64_t number = 0;
  std::array<std::uint64_t, 64> sizes{};
  std::size_t count = 0;

  bool has(std::uint64_t size) const { return std::count(sizes.data(), sizes.data() + count, size) > 0; }
};

// Returns the size of the weight's gradient that goes into this node, or 0 if none does.
std::uint64_t gradient_into(const Node* node) {
  const auto accumulates = [](const Node* each) { return each->sequence_nr() == UINT64_MAX; };
  for (int views = 0; node && !accumulates(node); ++views) {
    node = views < kMostViews && node->num_outputs() == 1 ? node->next_edge(0).function.get() : nullptr;
  }
  if (!node || node->num_inputs() != 1 || node->input_metadata(0).is_cpp_nested_tensor()) return 0;
  std::uint64_t size = node->input_metadata(0).options().dtype().itemsize();
  for (const c10::SymInt& length : node->input_metadata(0).shape_as_dim_vector()) {
    size *= static_cast<std::uint64_t>(length.maybe_as_int().value_or(0));
  }
  return size;
}

bool makes_gradient(const Node& node, std::uint64_t size) {
  if (node.num_outputs() == 0) return gradient_into(&node) == size;
  static thread_local GradientSizes known;
  if (known.node != &node || known.number != node.sequence_nr()) {
    known.node = &node;
    known.number = node.sequence_nr();
    known.count = 0;
    for (const auto& edge : node.next_edges()) {
      const std::uint64_t found = gradient_into(edge.function.get());
      if (found > 0 && known.count < known.sizes.size() && !known.has(found)) known.sizes[known.count++] = found;
    }
  }
  return known.has(size);
}

mmgp_grad_context grad_context() {
  const c10::AutogradState& modes = c10::AutogradState::get_tls_state();
  if (modes.get_grad_mode()) {
    const bool is_below = c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
    return is_below ? MMGP_IN_OPERATOR : MMGP_IN_GRAD_MODE;
  }
  // `no_grad` leaves the forward mode on, and a Function turns it off.
  return modes.get_fw_grad_mode() || modes.get_inference_mode() ? MMGP_NO_GRAD : MMGP_IN_FUNCTION;
}

}  // namespace

void probe_autograd(std::uint64_t size, mmgp_autograd* state) noexcept try {
  state->context = grad_context();
  state->next_node = at::sequence_number::peek();
  if (state->context != MMGP_NO_GRAD) state->thread = at::RecordFunction::currentThreadId();
  if (const auto node = torch::autograd::get_current_node()) {
    state->node_thread = node->thread_id();
    state->node = node->sequence_nr();
    state->backward = size > 0 && makes_gradient(*node, size) ? MMGP_MAKES_GRADIENT : MMGP_IN_BACKWARD;
  }
} catch (const std::exception&) {
  state->backward = MMGP_IN_BACKWARD;  // Only the look at a node's edges can throw.
}

}  // namespace mmgp::binding
