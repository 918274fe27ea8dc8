// Starts copies ahead of need, after each step of the job.
//
// A copy starts as late as lets the bus finish all that is due, with a margin. That keeps storages in VRAM for as long
// as it can, and spreads the evictions of one round, and so the fetches of the next, evenly over a loop.
#pragma once

#include "components/vmm_alloc/paging/planner/evictor.h"

namespace mmgp::paging {

class Planner {
 public:
  Planner(Device& device, const Predictor& predictor, const Costs& costs, Agenda& agenda, Bus& bus, TwinSupply& supply,
          Evictor& evictor, Moves& moves)
      : device_(device),
        predictor_(predictor),
        costs_(costs),
        agenda_(agenda),
        bus_(bus),
        supply_(supply),
        evictor_(evictor),
        moves_(moves) {}

  // Notes that VRAM is short now, by so many bytes.
  void note_shortage(StreamRef stream, Bytes request);
  // Goes back to a job's state before VRAM ran low.
  void rest();
  void after_step(StreamRef stream, Bytes allocated);
  // Gives a storage that is away a block, evicting on these terms if it has to.
  bool fetch(Storage& storage, Evictor::Terms terms);
  // Whether a storage would fit beside all that the job is about to allocate.
  bool has_room_to_spare(const Storage& storage);
  PagingRoom::Levels levels(StreamRef stream, bool asks_driver = false);

 private:
  void watch_level(StreamRef stream, Bytes allocated);
  void repay(StreamRef stream, Bytes overdrawn);
  void fetch_ahead(StreamRef stream);
  void save_ahead(StreamRef stream);
  void save_those_that_retire();
  bool is_bus_needed_now() const;
  bool is_backed_up(Direction direction, double seconds) const;
  // Returns the last moment of the outlook that is not after a tick, or else the first.
  const Predictor::Moment& moment_at(Tick tick) const;

  Device& device_;
  const Predictor& predictor_;
  const Costs& costs_;
  Agenda& agenda_;
  Bus& bus_;
  TwinSupply& supply_;
  Evictor& evictor_;
  Moves& moves_;
  Predictor::Outlook outlook_{{0, 0, 0}};
  std::vector<double> needs_;  // For each moment of the outlook, the bytes that must have been evicted by then.
  Bytes capacity_ = 0;
  Bytes next_look_at_level_ = 0;
  Tick next_look_at_tick_ = 0;
  double planned_at_ = 0;
};

}  // namespace mmgp::paging
