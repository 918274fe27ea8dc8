// The order of one thread's allocations in a pool's warm-up, so that the capture can have the warm-up's outputs.
#pragma once

#include <optional>
#include <thread>
#include <unordered_map>
#include <vector>

#include "components/base/units.h"
#include "components/vmm_alloc/core/pool/pool_id.h"

namespace mmgp {

class OutputPlan {
 public:
  explicit OutputPlan(PoolId pool) : pool_(pool) {}

  PoolId pool() const { return pool_; }
  bool concerns(PoolId pool) const { return pool == pool_ && thread_ == std::this_thread::get_id(); }

  void pause();
  // The live block at this address must have been allocated while the order was recorded. It returns false if it was
  // bound already.
  bool bind(Address address, Bytes requested);
  void follow();
  // A capture starts. What PyTorch allocated for itself just before is no part of the order.
  void restart();
  // Whether the order was the same. The plan then takes no further part.
  bool finish();

  // The output that the next allocation is to be, if it is of this size.
  std::optional<Address> next_output(Bytes requested) const;
  void note_allocation(Bytes requested, Address address);
  // A block that is no part of the order has this address now.
  void forget(Address address) { step_at_.erase(address); }
  std::vector<Address> outputs() const;

 private:
  enum class State { kNoting, kPaused, kFollowing, kFinished };
  struct Step {
    Bytes requested;
    std::optional<Address> output;
  };

  const PoolId pool_;
  const std::thread::id thread_ = std::this_thread::get_id();
  State state_ = State::kNoting;
  std::vector<Step> steps_;
  std::unordered_map<Address, std::size_t> step_at_;  // The step of the latest block at each address.
  std::size_t next_ = 0;
  bool differs_ = false;
  bool gave_output_ = false;
};

}  // namespace mmgp
