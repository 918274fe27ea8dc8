// Weighs the driver's time for views and pages against the job's time, and says when VRAM should be spent to save it.
//
// Both times are estimates from what the heap sees. So a job holds the same VRAM on every machine, and in a replay.
#pragma once

#include <optional>

#include "components/vmm_alloc/core/heap/caching_model.h"

namespace mmgp {

class MappingMeter {
 public:
  // Any request stands for some of the job's time.
  void note_request(Bytes size) { job_ += kRequest + size / kBytesANanosecond; }
  // These two take only the blocks that do not lie in slabs.
  void note_block(CachingModel::Owner arena, Range block) {
    if (!model_) return;
    model_->allocate(arena, block.begin, block.size());
    end_overrun_if_paid();
  }
  void note_free(CachingModel::Owner arena, Range block) {
    if (model_) model_->free(arena, block.begin, block.size());
  }
  void note_mappings(std::size_t count);
  // Notes that the cache has been emptied of `released` bytes, out of `held`, and that `stranded` free bytes stay.
  void note_emptying(Bytes released, Bytes held, Bytes stranded);

  // Returns 0 unless views have taken more than their share of the time. The result then rises from `peak` with the
  // time that was lost, up to what PyTorch's default allocator would hold. `in_use` is what the live blocks take.
  Bytes most_to_hold(Bytes in_use, Bytes peak);
  // How often in a row the cache has been emptied so soon that taking its pages again costs more than its share. An
  // emptying that leaves much stranded ends the row, because large pages would strand more.
  unsigned early_emptyings() const { return early_emptyings_; }
  Bytes held_before_emptying() const { return held_before_emptying_; }

 private:
  using Nanoseconds = std::int64_t;

  // The five workloads of the benchmarks take one to two times as long as these say.
  static constexpr std::uint64_t kRequest = 2000;
  static constexpr Bytes kBytesANanosecond = 500;

  void end_overrun_if_paid();
  void settle();

  std::uint64_t job_ = 0;  // The job's time so far, in nanoseconds.
  std::uint64_t job_when_settled_ = 0;
  std::uint64_t job_when_emptied_ = 0;
  Nanoseconds debt_ = 0;     // The time for views beyond their share. Credit is negative.
  Nanoseconds overrun_ = 0;  // The time for views since the debt reached its limit.
  // The model slows every request down, so it runs only from an overrun until all credit is back.
  std::optional<CachingModel> model_;
  unsigned early_emptyings_ = 0;
  Bytes held_before_emptying_ = 0;
};

}  // namespace mmgp
