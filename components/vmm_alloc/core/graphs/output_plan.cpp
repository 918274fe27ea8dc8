#include "components/vmm_alloc/core/graphs/output_plan.h"

#include <stdexcept>

namespace mmgp {

void OutputPlan::pause() {
  if (state_ == State::kNoting) state_ = State::kPaused;
}

bool OutputPlan::bind(Address address, Bytes requested) {
  if (state_ > State::kPaused) throw std::invalid_argument("an output must be bound before the plan's capture");
  const auto found = step_at_.find(address);
  if (found == step_at_.end() || steps_[found->second].requested != requested)
    throw std::invalid_argument("OutputPlan.bind() needs a tensor that was allocated in the warm-up, before pause().");
  return !std::exchange(steps_[found->second].output, address);
}

void OutputPlan::follow() {
  if (state_ > State::kPaused) throw std::invalid_argument("a plan serves one capture");
  state_ = State::kFollowing;
}

void OutputPlan::restart() {
  if (state_ != State::kFollowing || gave_output_) return;
  next_ = 0;
  differs_ = false;
}

bool OutputPlan::finish() {
  if (state_ < State::kFollowing) differs_ = true;
  state_ = State::kFinished;
  return !differs_ && next_ == steps_.size();
}

std::optional<Address> OutputPlan::next_output(Bytes requested) const {
  const bool in_step = state_ == State::kFollowing && !differs_ && next_ < steps_.size();
  return in_step && steps_[next_].requested == requested ? steps_[next_].output : std::nullopt;
}

void OutputPlan::note_allocation(Bytes requested, Address address) {
  if (state_ == State::kNoting) {
    step_at_[address] = steps_.size();
    steps_.push_back({requested, std::nullopt});
  } else if (state_ == State::kPaused) {
    forget(address);
  } else if (state_ == State::kFollowing && !differs_) {
    differs_ = next_ == steps_.size() || steps_[next_].requested != requested ||
               steps_[next_].output.value_or(address) != address;
    if (!differs_ && steps_[next_++].output) gave_output_ = true;
  }
}

std::vector<Address> OutputPlan::outputs() const {
  std::vector<Address> all;
  for (const Step& step : steps_) {
    if (step.output) all.push_back(*step.output);
  }
  return all;
}

}  // namespace mmgp
