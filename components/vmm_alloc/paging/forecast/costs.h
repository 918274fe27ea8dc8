// Estimates how long operators and copies take on this machine, from a few that are timed.
#pragma once

#include <unordered_map>

#include "components/base/units.h"

namespace mmgp::paging {

class Costs {
 public:
  // An operator, and the size of its inputs to within a factor of two.
  using Kind = std::uint64_t;
  static Kind kind_of(std::uint32_t op, Bytes inputs);

  // The time of a step, and of the `skipped` operators before it.
  double seconds_of(Kind kind, Bytes touched, std::uint64_t skipped) const;
  double seconds_to_copy(Bytes size) const { return static_cast<double>(size) / bus_rate_; }
  double bus_rate() const { return bus_rate_; }

  // These two say whether to time the one that is about to be queued.
  bool should_time(Kind kind);
  bool should_time_copy(Bytes size);
  void note_operator(Kind kind, Bytes touched, double seconds);
  void note_copy(Bytes size, double seconds);

 private:
  struct Rate {
    double seconds_a_byte = 0;  // This is 0 until one has been timed.
    std::uint64_t seen = 0;
  };

  std::unordered_map<Kind, Rate> rates_;
  double bus_rate_ = 20e9;
  std::uint64_t copies_seen_ = 0;
  bool has_timed_a_copy_ = false;
};

}  // namespace mmgp::paging
