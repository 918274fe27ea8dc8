#include "components/pager/hidden_operators.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <vector>

namespace mmgp::pager {

// PyTorch reads its list of unobserved operators only as it registers them, and keeps the answer in a private constant,
// which each call reads anew. An explicit instantiation may name private members.
void set_observed(const c10::OperatorHandle& handle, bool is_observed);

template <auto kDefinition, auto kIsObserved>
struct ObservedFlag {
  friend void set_observed(const c10::OperatorHandle& handle, bool is_observed) {
    const_cast<volatile bool&>((handle.*kDefinition)->op.*kIsObserved) = is_observed;
  }
};
template struct ObservedFlag<&c10::OperatorHandle::operatorDef_, &c10::impl::OperatorEntry::is_observed_>;

namespace {

// This list takes no lock, because a forked child uses it too. It is never freed.
struct Hidden {
  c10::OperatorHandle handle;
  Hidden* next;
};
std::atomic<Hidden*> hidden{nullptr};
std::atomic<bool> may_hide{true};

}  // namespace

void hide_operator(const c10::OperatorName& name) {
  const auto handle = may_hide ? c10::Dispatcher::singleton().findOp(name) : std::nullopt;
  if (!handle) return;
  set_observed(*handle, false);
  auto* added = new Hidden{*handle, hidden};
  while (!hidden.compare_exchange_weak(added->next, added)) {
  }
  if (!may_hide) set_observed(*handle, true);
}

void show_operators() {
  may_hide = false;
  for (const Hidden* each = hidden; each; each = each->next) set_observed(each->handle, true);
}

void look_for_other_observers() {
  if (!may_hide.load(std::memory_order_relaxed)) return;
  const auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  if (callbacks && callbacks->callbacks_.size() > 1) show_operators();
}

}  // namespace mmgp::pager
