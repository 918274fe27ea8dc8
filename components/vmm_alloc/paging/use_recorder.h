// Writes one device's operators, their operands and their times into a trace (see docs/commands.md).
#pragma once

#include <chrono>

#include "components/vmm_alloc/paging/caller.h"

namespace mmgp::paging {

// Takes a line: its letter, the tensor that it concerns or else 0, and its other numbers.
using TraceSink = std::function<void(char kind, Address block, std::initializer_list<std::uint64_t> numbers)>;

class UseRecorder {
 public:
  UseRecorder(Driver& driver, int device, Bus& bus, TraceSink sink)
      : device_(device),
        bus_(bus),
        sink_(std::move(sink)),
        stopwatch_(driver, device, true),
        waited_(bus.totals().waited) {}

  void note_operator(const Caller& caller, const Caller::Visit& visit);
  void note_use(const Storage& storage, const Operand& operand);
  void note_fixed(const Storage& storage);
  // The operator's kernels are queued between these two calls.
  void start(Caller::Visit& visit);
  void stop(const Caller::Visit& visit);
  // Writes the times that are known by now.
  void collect();

 private:
  using Clock = std::chrono::steady_clock;

  // Counts the time for which it lives as the recorder's own.
  class OwnTime {
   public:
    explicit OwnTime(Clock::duration& total) : total_(total) {}
    ~OwnTime() { total_ += Clock::now() - start_; }
    OwnTime(const OwnTime&) = delete;
    OwnTime& operator=(const OwnTime&) = delete;

   private:
    Clock::duration& total_;
    const Clock::time_point start_ = Clock::now();
  };

  const int device_;
  Bus& bus_;
  const TraceSink sink_;
  Stopwatch stopwatch_;
  std::optional<Clock::time_point> last_start_;
  Clock::duration own_time_{};  // This is what the recording has cost the CPU since `last_start_`.
  double waited_;               // The job's waits that have been taken out of its times.
};

}  // namespace mmgp::paging
