#include "components/pager/operator_rules.h"

#ifndef _WIN32
#include <pthread.h>
#endif

#include <ATen/core/function_schema.h>

#include <array>
#include <list>
#include <set>
#include <string_view>

#include "components/base/mutex.h"
#include "components/pager/hidden_operators.h"

namespace mmgp::pager {
namespace {

using Names = std::initializer_list<const char*>;

// These are aten's names. One that ends in * stands for all that start like it.
constexpr Names kTransparent{"_unsafe_view",
                             "unsafe_split*",
                             "unsafe_chunk",
                             "type_as",
                             "dropout",
                             "feature_dropout",
                             "alpha_dropout",
                             "broadcast_tensors",
                             "atleast_*",
                             "result_type",
                             "is_pinned",
                             "is_same_size",
                             "is_set_to",
                             "is_floating_point",
                             "is_signed",
                             "is_inference",
                             "is_contiguous",
                             "is_coalesced",
                             "_has_*",
                             "sym_*",
                             "stride",
                             "numel",
                             "dim",
                             "record_stream",
                             "detach_",
                             "requires_grad_",
                             "retain_grad",
                             "t_",
                             "transpose_",
                             "squeeze_",
                             "unsqueeze_",
                             "as_strided_",
                             "swapaxes_",
                             "swapdims_",
                             "set_data",
                             "set_",
                             "_backward",
                             "_fused_sdp_choice",
                             "_assert_tensor_metadata",
                             "_debug_has_internal_overlap"};
// These only choose another operator, and reshape its operands.
constexpr Names kComposite{"linear",
                           "matmul",
                           "einsum",
                           "conv1d",
                           "conv2d",
                           "conv3d",
                           "batch_norm",
                           "_batch_norm_impl_index",
                           "layer_norm",
                           "group_norm",
                           "rms_norm",
                           "scaled_dot_product_attention",
                           "softmax",
                           "log_softmax",
                           "cross_entropy_loss",
                           "nll_loss_nd",
                           "nll_loss",
                           "pad",
                           "item",
                           "is_nonzero"};
constexpr Names kReadOnlyShapes{"empty*", "new_*", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"};
constexpr Names kCopy{"copy_", "_to_copy", "clone", "empty*", "new_empty*", "resize_", "_local_scalar_dense", "item"};
constexpr Names kPassOnce{"_foreach_*", "_amp_foreach_*", "_fused_adam*", "_fused_sgd*", "_fused_adagrad*"};
constexpr Names kReadLittleOfFirst{"embedding", "embedding_bag", "_embedding_bag", "_embedding_bag_forward_only",
                                   "index_select"};
constexpr Names kKeepAddresses{"_lazy_clone", "_cudnn_rnn*", "_cudnn_init_dropout_state"};
// Batch normalization writes these, although its schemas do not say so.
constexpr Names kWrittenArguments{"running_mean", "running_var"};

constexpr Names kOwnNamespaces{"prim",
                               "prims",
                               "inductor",
                               "inductor_prims",
                               "rngprims",
                               "fsdp",
                               "_dtensor",
                               "_native",
                               "_c10d_functional",
                               "_c10d_functional_autograd",
                               "c10d_functional",
                               "cuda",
                               "streams",
                               "mempool",
                               "torch_attn",
                               "torch_nn"};
constexpr Names kOtherTransparent{"profiler::*", "inductor::_reinterpret_tensor", "inductor::_alloc_from_pool"};
// A batch of these is launched only at its end, which nothing announces.
constexpr Names kPointToPoint{"send", "recv_*"};

bool is_among(std::string_view name, Names names) {
  return std::any_of(names.begin(), names.end(), [&](std::string_view each) {
    return each.ends_with('*') ? name.starts_with(each.substr(0, each.size() - 1)) : name == each;
  });
}

std::uint32_t key_of(const std::string& name) {
  std::uint32_t hash = 0x811C9DC5;  // This is FNV-1a, so that keys are the same in every trace.
  for (const char each : name) hash = (hash ^ static_cast<unsigned char>(each)) * 0x01000193;
  return hash;
}

void describe_aten(Rule& rule, std::string_view name, const c10::FunctionSchema& schema) {
  const auto& arguments = schema.arguments();
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const c10::AliasInfo* alias = arguments[index].alias_info();
    if ((alias && alias->isWrite()) || is_among(arguments[index].name(), kWrittenArguments)) {
      rule.writes |= std::uint64_t{1} << std::min<std::size_t>(index, 63);
    }
  }
  const bool is_view = rule.writes == 0 && !schema.returns().empty() && schema.returns()[0].alias_info();
  rule.is_transparent = is_view || is_among(name, kTransparent) || is_among(name, kComposite);
  rule.reads_only_shapes = is_among(name, kReadOnlyShapes) && rule.writes == 0;
  rule.reads_little_of_first = is_among(name, kReadLittleOfFirst);
  rule.kind = is_among(name, kCopy) ? MMGP_COPIES : is_among(name, kPassOnce) ? MMGP_PASSES_ONCE : MMGP_COMPUTES;
  if (is_among(name, kKeepAddresses)) rule.reason = "the operator " + schema.name() + " keeps its address";
}

class Rules {
 public:
  // Another library's operator may be removed, and its name's address used again. So only aten's are `lasting`.
  const Rule* find(const at::RecordFunction& call, bool* is_lasting) {
    const auto full = call.operator_name();
    if (!full) return nullptr;
    *is_lasting = full->name.starts_with("aten::");
    const std::string name = full->name + '.' + full->overload_name;
    const Lock lock(mutex_);
    const Rule*& known = by_name_[name];
    if (known) return known;
    const auto schema = call.operator_schema();
    if (schema) known = &rules_.emplace_back(describe(name, *schema));
    if (known && known->is_transparent && *is_lasting) hide_operator(*full);
    return known;
  }

  void vouch_for(const std::string& name_space) {
    const Lock lock(mutex_);
    vouched_.insert(name_space);
    std::erase_if(by_name_, [&](const auto& each) { return each.first.starts_with(name_space + "::"); });
  }

 private:
  Rule describe(const std::string& full_name, const c10::FunctionSchema& schema) const MMGP_REQUIRES(mutex_) {
    const std::size_t colons = schema.name().find("::");
    const std::string name_space = schema.name().substr(0, colons);
    const std::string name = colons == std::string::npos ? "" : schema.name().substr(colons + 2);
    Rule rule;
    rule.key = key_of(full_name);
    if (name_space == "aten") return describe_aten(rule, name, schema), rule;
    rule.writes = ~std::uint64_t{0};
    rule.is_transparent = is_among(schema.name(), kOtherTransparent);
    if (name_space == "c10d") {
      rule.claim = MMGP_CLAIM_COLLECTIVE;
      if (is_among(name, kPointToPoint)) rule.reason = "it was sent to or received from another rank";
    } else if (!is_among(name_space, kOwnNamespaces) && !vouched_.contains(name_space)) {
      rule.reason = "it was given to the custom operator " + schema.name();
    }
    return rule;
  }

  Mutex mutex_;
  std::list<Rule> rules_ MMGP_GUARDED_BY(mutex_);
  std::unordered_map<std::string, const Rule*> by_name_ MMGP_GUARDED_BY(mutex_);
  std::set<std::string> vouched_ MMGP_GUARDED_BY(mutex_);
};

// A forked child has a new table, since a thread that it lacks may have held the old one's lock.
Rules& rules() {
  static Rules* all = [] {
#ifndef _WIN32
    pthread_atfork(nullptr, nullptr, [] { all = new Rules; });
#endif
    return new Rules;
  }();
  return *all;
}

}  // namespace

const Rule* rule_of(const at::RecordFunction& call) {
  struct Recent {
    const char* name;
    const Rule* rule;
  };
  // The names of operators lie in their schemas, one for each overload.
  static thread_local std::array<Recent, 1024> recent{};
  const char* name = call.name();
  Recent& entry = recent[reinterpret_cast<std::uintptr_t>(name) * 0x9E3779B97F4A7C15U >> 54];
  if (C10_LIKELY(entry.name == name)) return entry.rule;
  bool is_lasting = false;
  const Rule* rule = rules().find(call, &is_lasting);
  if (is_lasting) entry = {name, rule};
  return rule;
}

void vouch_for(const std::string& name_space) { rules().vouch_for(name_space); }

}  // namespace mmgp::pager
