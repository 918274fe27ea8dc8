// The open output plans of one device. A plan is a user of its pool, and an owner of the outputs that are bound to it.
#pragma once

#include <map>

#include "components/vmm_alloc/core/graphs/output_plan.h"
#include "components/vmm_alloc/core/pool/device_state.h"

namespace mmgp {

class OutputPlans {
 public:
  explicit OutputPlans(DeviceState& state) : state_(state) {}

  bool empty() const { return plans_.empty(); }

  Serial open(PoolId pool);
  void pause(Serial plan) { at(plan).pause(); }
  void bind(Serial plan, Address address);
  void follow(Serial plan) { at(plan).follow(); }
  bool finish(Serial plan) { return at(plan).finish(); }
  // Removes the plan and returns it. The caller must then give up its outputs and its use of the pool.
  OutputPlan close(Serial plan);

  void note_capture(PoolId pool);
  // Returns the bound output that is to serve this request, with one more owner, or else null.
  Block* take_output(const Pool& pool, Bytes requested, StreamRef stream);
  void note_allocation(PoolId pool, Bytes requested, Address address);

 private:
  OutputPlan& at(Serial plan);

  DeviceState& state_;
  std::map<Serial, OutputPlan> plans_;
  Serial last_serial_ = 0;
};

}  // namespace mmgp
