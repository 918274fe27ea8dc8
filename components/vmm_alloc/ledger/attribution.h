// Gives an allocation its origin. What a backward pass allocates gets the origin of the forward operator behind it.
#pragma once

#include "components/base/units.h"
#include "components/vmm_alloc/ledger/origins.h"

namespace mmgp {

// See mmgp_autograd in api/ledger.h.
struct Autograd {
  enum class Context : std::int32_t { kNoGrad, kGrad, kOperator, kFunction };
  enum class Backward : std::int32_t { kNone, kOther, kGradient };

  std::uint64_t thread, next_node;
  std::uint64_t node_thread, node;
  Context context;
  Backward backward;
};

// Callers must hold its owner's lock, except where a method says otherwise.
class Attribution {
 public:
  // What the calling thread is doing.
  struct Caller {
    Origins::CallerKey key;
    Role role;
    Autograd autograd;
    std::uint64_t new_nodes;  // The thread has made this many autograd nodes since it was last looked at.
  };

  // While the probe is null, which is the default, nothing is known of autograd.
  static inline std::atomic<void (*)(Bytes size, Autograd* state)> probe{nullptr};

  // These two need no lock. The second is much quicker than the first.
  static Caller look_at_caller(Bytes size);
  static bool is_in_backward();

  OriginId origin_of(const Caller& caller, std::size_t capacity = Origins::kCapacity);

  Origins origins;

 private:
  struct Node {
    std::uint64_t thread = 0, number = 0;
    OriginId origin = Origins::kOverflow;
  };

  Node& slot_of(std::uint64_t thread, std::uint64_t number);

  // These rings hold the origins of the latest autograd nodes. Threads have their own, since checkpointing makes nodes
  // in the backward pass's thread while those of the forward pass are still needed.
  std::array<std::vector<Node>, 8> nodes_;
  OriginId last_forward_ = Origins::kOverflow;
};

}  // namespace mmgp
