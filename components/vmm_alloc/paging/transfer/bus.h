// The two side streams on which one device's storages cross the bus, and their order with the job's streams.
#pragma once

#include "components/vmm_alloc/paging/forecast/costs.h"
#include "components/vmm_alloc/paging/transfer/job_streams.h"
#include "components/vmm_alloc/paging/transfer/stopwatch.h"

namespace mmgp::paging {

enum class Direction { kOut, kIn };

// A copy that has been queued. The serial 0 stands for none.
struct Copy {
  Direction direction = Direction::kOut;
  std::uint64_t serial = 0;
  double done_at = 0;  // An estimate, by `Bus::clock`.
};

// Unless a method says otherwise, it throws DriverError if the driver fails or a capture forbids it.
class Bus {
 public:
  struct Totals {
    Bytes out = 0;
    Bytes in = 0;
    double waited = 0;  // The seconds for which the job's streams stood still.
  };

  Bus(Driver& driver, int device, Captures& captures, Costs& costs);
  ~Bus();
  Bus(const Bus&) = delete;
  Bus& operator=(const Bus&) = delete;

  // Must come before the job queues work on a stream. It returns false if the pager cannot follow that work, because
  // the stream is capturing or may be destroyed.
  bool admit(StreamRef stream);
  // Queues a copy behind all that the job has queued.
  Copy copy(Direction direction, Address in_vram, Address in_ram, Bytes size);
  // Makes the job's streams wait for a copy. If they cannot, the CPU waits. `timed` is the stream whose wait is
  // counted.
  void await(Copy copy, StreamHandle timed);
  // Must come before VRAM is freed behind the job's back.
  void prepare_to_free();
  // Makes later copies wait for streams that the pager does not know, such as NCCL's.
  void follow_unknown_streams();
  // Makes the CPU wait until any stream at all may use what has moved.
  void finish_moves();

  // The estimated time of the job's queued work, at its end.
  double clock() const { return clock_; }
  void advance(double seconds) { clock_ += seconds; }
  // How long a copy that is queued now would wait for its turn.
  double backlog(Direction direction) const { return std::max(lane(direction).busy_until - clock_, 0.0); }
  // This counts the waits, so that an operator that had one is not timed.
  std::uint64_t waits() const { return waits_; }

  // Does the housekeeping: it reads the stopwatch, and recycles events. It does not throw.
  void tidy_up();
  const Totals& totals() const { return totals_; }
  JobStreams& streams() { return streams_; }
  Stopwatch& stopwatch() { return stopwatch_; }

 private:
  struct Lane {
    std::optional<StreamHandle> stream;
    std::deque<EventHandle> events;  // One for each copy after the `finished` one.
    std::uint64_t finished = 0;
    std::uint64_t awaited = 0;
    double busy_until = 0;
  };

  Lane& lane(Direction direction) { return lanes_[static_cast<std::size_t>(direction)]; }
  const Lane& lane(Direction direction) const { return lanes_[static_cast<std::size_t>(direction)]; }
  StreamHandle stream_of(Lane& lane);
  void finish(Lane& lane, std::uint64_t serial);
  void note_finished(Lane& lane, std::uint64_t serial);

  Driver& driver_;
  const int device_;
  Costs& costs_;
  Events events_;
  Stopwatch stopwatch_;
  JobStreams streams_;
  std::array<Lane, 2> lanes_;
  double clock_ = 0;
  std::uint64_t waits_ = 0;
  std::uint64_t tidyings_ = 0;
  bool has_unfinished_moves_ = false;
  Totals totals_;
};

}  // namespace mmgp::paging
