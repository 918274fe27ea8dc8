#include "components/pager/operator_hook.h"

#include <ATen/core/Tensor.h>

#include "components/pager/hidden_operators.h"
#include "components/pager/operator_rules.h"
#include "components/pager/session.h"

namespace mmgp::pager {
namespace {

constexpr std::size_t kStorageOverLittleView = 8;
constexpr std::size_t kLargestSmallView = 1 << 20;

template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit& visit) {
  if (value.isTensor()) return visit(*value.toTensor().unsafeGetTensorImpl());
  if (!value.isList()) return;
  for (const c10::IValue& each : value.toListRef()) {
    if (!each.isTensor() && !each.isList() && !each.isNone()) return;
    for_each_tensor(each, visit);
  }
}

// Kernels reach a sparse tensor's indices and values with no operator that would name them.
c10::StorageImpl* storage_of(const c10::TensorImpl& tensor, Announcer& announcer) {
  c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  constexpr c10::DispatchKeySet kSparse({c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr});
  if (!storage && tensor.key_set().has_any(kSparse)) announcer.fix_all("it is a part of a sparse tensor");
  return storage;
}

void announce_inputs(const at::RecordFunction& call, const Rule& rule, Announcer& announcer) {
  std::uint32_t slot = announcer.next_slots();
  std::size_t argument = 0;
  int large_views = 0;
  bool has_host_side = false;
  auto visit = [&](const c10::TensorImpl& tensor) {
    c10::StorageImpl* storage = storage_of(tensor, announcer);
    const bool writes = (rule.writes >> std::min<std::size_t>(argument, 63) & 1) != 0;
    has_host_side = has_host_side || (storage && storage->device_type() != session.device_type);
    if (!storage || !announcer.add(*storage, slot++, writes ? MMGP_OPERAND_WRITES : 0)) return;
    std::uint32_t& flags = announcer.added().back().flags;
    if (argument == 0 && rule.reads_little_of_first) {
      flags |= MMGP_OPERAND_IN_PLACE;
      return;
    }
    const std::size_t bytes = static_cast<std::size_t>(tensor.numel()) * tensor.itemsize();
    large_views += bytes > kLargestSmallView ? 1 : 0;
    if (bytes <= storage->nbytes() / kStorageOverLittleView) flags |= MMGP_OPERAND_IN_PLACE;
  };
  for (const c10::IValue& input : call.inputs()) {
    has_host_side = has_host_side || (input.isDevice() && input.toDevice().type() != session.device_type);
    for_each_tensor(input, visit);
    ++argument;
  }
  for (mmgp_operand& each : announcer.added()) {
    // A copy to or from the CPU crosses the bus anyway. A product of two large views reads each many times.
    if (rule.kind == MMGP_COPIES && has_host_side) each.flags |= MMGP_OPERAND_IN_PLACE;
    if (rule.kind == MMGP_COMPUTES && large_views > 1) each.flags &= ~std::uint32_t{MMGP_OPERAND_IN_PLACE};
  }
  announcer.send(rule.claim);
}

std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call) {
  const Rule* rule = rule_of(call);
  if (!rule || rule->is_transparent) return nullptr;
  Announcer& announcer = Announcer::of_this_thread();
  announcer.enter(rule->key, rule->kind);
  if (announcer.is_outermost()) look_for_other_observers();
  if (!rule->reason.empty()) announcer.fix_all(rule->reason.c_str());
  if (!rule->reads_only_shapes) announce_inputs(call, *rule, announcer);
  return nullptr;
}

void after(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  const Rule* rule = rule_of(call);
  if (!rule || rule->is_transparent) return;
  Announcer& announcer = Announcer::of_this_thread();
  std::uint32_t slot = announcer.next_slots();
  auto visit = [&](const c10::TensorImpl& tensor) {
    if (c10::StorageImpl* storage = storage_of(tensor, announcer)) {
      announcer.add(*storage, slot++, MMGP_OPERAND_RESULT);
    }
  };
  for (const c10::IValue& output : call.outputs()) for_each_tensor(output, visit);
  announcer.send(rule->claim);
  announcer.leave();
}

}  // namespace

void set_hook(bool is_wanted) {
  static at::CallbackHandle handle = 0;
  if (is_wanted && handle == 0) {
    handle = at::addGlobalCallback(at::RecordFunctionCallback(before, after)
                                       .needsInputs(true)
                                       .needsOutputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
  } else if (!is_wanted && handle != 0) {
    at::removeCallback(std::exchange(handle, 0));
  }
  session.is_active = is_wanted;
}

}  // namespace mmgp::pager
