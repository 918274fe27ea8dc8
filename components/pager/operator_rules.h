// What each of PyTorch's operators does with its operands' bytes and addresses.
#pragma once

#include <ATen/record_function.h>

#include <string>

#include "components/vmm_alloc/api/paging.h"

namespace mmgp::pager {

struct Rule {
  // It only makes views, or calls other operators. Those are announced as if it were not there.
  bool is_transparent = false;
  bool reads_only_shapes = false;
  bool reads_little_of_first = false;  // As of a token table.
  std::uint64_t writes = 0;            // A bit for each argument. The last bit stands for all later ones too.
  std::uint32_t key = 0;
  mmgp_operator_kind kind = MMGP_COMPUTES;
  mmgp_claim claim = MMGP_CLAIM_NONE;
  std::string reason;  // If this is not empty, the operator fixes all that it touches.
};

// Returns null for a call that is no operator, such as a node of autograd's. A rule is never freed.
const Rule* rule_of(const at::RecordFunction& call);
void vouch_for(const std::string& name_space);

}  // namespace mmgp::pager
