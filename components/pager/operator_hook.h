// Announces every operator that PyTorch's dispatcher runs, on any thread.
#pragma once

namespace mmgp::pager {

// Calls must not overlap.
void set_hook(bool is_wanted);

}  // namespace mmgp::pager
