// Keeps PyTorch from calling back for operators that only make views. They are most of a job's operators, and PyTorch
// spends longer on a callback's arguments than on some of them.
//
// That hides them from every observer. So they are all shown again, for good, once another one appears, such as the
// profiler.
#pragma once

#include <ATen/core/operator_name.h>

namespace mmgp::pager {

void hide_operator(const c10::OperatorName& name);
void show_operators();
// Shows the operators if this thread has another observer.
void look_for_other_observers();

}  // namespace mmgp::pager
