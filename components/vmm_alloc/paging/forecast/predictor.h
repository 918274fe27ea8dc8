// Learns from a job's steps when each storage is needed next, and how much memory the coming steps will add.
#pragma once

#include "components/vmm_alloc/paging/forecast/loop_finder.h"
#include "components/vmm_alloc/paging/forecast/sweep.h"

namespace mmgp::paging {

class Predictor {
 public:
  struct Operand {
    Pattern* storage;
    std::uint32_t slot;  // This tells an operator's operands apart, whichever of them are large.
    bool writes;
  };
  struct Step {
    std::uint32_t op = 0;
    Tick skipped = 0;  // The operators since the last step.
    double seconds = 0;
    Bytes touched = 0;
    Bytes peak = 0;
    Bytes rest = 0;
    std::vector<Operand> operands;
  };
  // A moment to come: its distance in seconds, and the most by which the allocated bytes will have grown until then.
  struct Moment {
    Tick tick;
    double seconds;
    double growth;
  };
  using Outlook = std::vector<Moment>;

  void note_step(const Step& step);
  void note_death(const Pattern& storage);

  Tick now() const { return now_; }
  NextUse next_use(const Pattern& storage) const;
  // This changes when the predictions for all storages do.
  std::uint64_t version() const { return loop_.changes() + sweep_.count() + turns_; }
  // Lists moments from the next step on, until one is so many seconds away. It lists at least one.
  void look_ahead(double seconds, Outlook& outlook) const;

 private:
  void note_use(const Operand& operand, std::size_t position, const History::Step& step, bool is_repeat);
  // Learns from the step that this one repeats how sizes and times have changed.
  void compare_with_last_round(const Step& step);
  std::optional<NextUse> from_loop(const Pattern& storage) const;
  Tick guess(const Pattern& storage) const;

  History history_;
  LoopFinder loop_{history_};
  Sweep sweep_;
  Tick now_ = 0;
  std::uint64_t turns_ = 0;  // How often the job has entered or left a loop.
  // These are running sums over the recent steps, and over those that they repeat. Shapes vary from round to round.
  struct Pair {
    double now = 0;
    double then = 0;

    double ratio() const;
  } born_, seconds_;
  Bytes steady_ = 0;
};

}  // namespace mmgp::paging
