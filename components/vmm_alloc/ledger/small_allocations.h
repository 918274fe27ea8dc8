// Decides which of a device's small allocations get an origin. Reading a stack for each would slow inference down.
//
// They get one while their number is rising, as it does when a model is loaded or something leaks, and in training.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace mmgp {

// The allocator's lock orders the calls, except that of `forget_old_highs`. A race with that one only delays a
// decision.
class SmallAllocations {
 public:
  static constexpr std::int64_t kLeastCredit = 20'000;  // This many are recorded after the last reason to do so.
  static constexpr std::int64_t kMostCredit = 1 << 22;

  // Says whether to record this allocation. `is_training` is asked now and then, while none is recorded.
  template <class IsTraining>
  bool note_allocation(IsTraining is_training) {
    const std::int64_t live = add(live_, 1);
    if (live > get(recent_high_)) set(recent_high_, live);
    if (live > get(high_)) {
      // The credit did not last until the next high, so a leak may lie in the part of a step that it missed.
      if (get(credit_) < 0) set(grant_, std::min(2 * get(grant_), kMostCredit));
      set(high_, live);
      set(credit_, get(grant_));
    }
    const std::int64_t credit = add(credit_, -1);
    if (credit >= 0) return true;
    if (credit % kBetweenQuestions != 0 || !is_training()) return false;
    note_training();
    return true;
  }
  void note_free() { add(live_, -1); }
  void note_training() { set(credit_, std::max(get(credit_), kLeastCredit)); }

  // From now on, only the time since the previous call counts for what is a new high.
  void forget_old_highs() {
    if (get(credit_) < 0) set(grant_, kLeastCredit);
    set(high_, get(recent_high_));
    set(recent_high_, get(live_));
  }

 private:
  using Count = std::atomic<std::int64_t>;
  static constexpr std::int64_t kBetweenQuestions = 64;

  static std::int64_t get(const Count& count) { return count.load(std::memory_order_relaxed); }
  static void set(Count& count, std::int64_t value) { count.store(value, std::memory_order_relaxed); }
  static std::int64_t add(Count& count, std::int64_t change) {
    const std::int64_t sum = get(count) + change;
    set(count, sum);
    return sum;
  }

  Count live_{0}, high_{0}, recent_high_{0};
  Count credit_{kLeastCredit}, grant_{kLeastCredit};
};

}  // namespace mmgp
