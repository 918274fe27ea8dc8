// Keeps storages where they are while somebody tells tensors apart by their addresses.
//
// If an address passed to another storage during such a loop, two weights would be taken for one. The loop is taken to
// be over once the job has computed for a while, and has asked for no further address.
#pragma once

#include "components/vmm_alloc/paging/planner/agenda.h"

namespace mmgp::paging {

class Comparisons {
 public:
  explicit Comparisons(Agenda& agenda) : agenda_(agenda) {}

  void add(Storage& storage) {
    if (std::exchange(storage.is_compared, true)) return;
    compared_.push_back(storage.weak_from_this());
    steps_left_ = kStepsThatEndALoop;
  }

  void note_computing_step() {
    if (compared_.empty() || --steps_left_ > 0) return;
    for (const auto& each : std::exchange(compared_, {})) {
      if (const auto storage = each.lock()) {
        storage->is_compared = false;
        agenda_.update(*storage);
      }
    }
  }

 private:
  static constexpr int kStepsThatEndALoop = 16;

  Agenda& agenda_;
  std::vector<std::weak_ptr<Storage>> compared_;
  int steps_left_ = 0;
};

}  // namespace mmgp::paging
