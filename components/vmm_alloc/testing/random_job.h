// A seeded application that does everything that an application may.
#pragma once

#include <random>
#include <vector>

#include "components/vmm_alloc/testing/rig.h"

namespace mmgp::testing {

class RandomJob {
 public:
  // The devices must have access to each other. `largest` bounds its tensors.
  RandomJob(Rig& rig, int devices, Bytes largest, std::uint64_t seed);

  // Running out of memory is a normal outcome. Other errors pass through, and the job can go on after them.
  void step();
  void drop_all();

  int allocations = 0;
  int shortages = 0;

 private:
  std::uint64_t below(std::uint64_t bound) { return random_() % bound; }
  Bytes pick_size();
  void allocate();
  Tensor take(std::size_t index);
  void drop(std::size_t index) { rig_.drop(take(index)); }
  void replace_foreign_stream();

  Rig& rig_;
  const int devices_;
  const Bytes largest_;
  std::mt19937_64 random_;
  std::vector<StreamRef> streams_;  // The last stream is not permanent: it is destroyed now and then.
  // These streams use other streams' tensors. The allocator never hears of some of them.
  std::vector<StreamRef> readers_;
  std::vector<Tensor> tensors_;
  Bytes growing_ = 0;
};

}  // namespace mmgp::testing
