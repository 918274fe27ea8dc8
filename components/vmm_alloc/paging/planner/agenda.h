// One device's storages that are free to move, in the order in which they are expected to be needed.
//
// It stays empty until VRAM first runs low, so a job with room to spare does not pay for it.
#pragma once

#include "components/vmm_alloc/paging/forecast/predictor.h"
#include "components/vmm_alloc/paging/transfer/registry.h"

namespace mmgp::paging {

class Agenda {
 public:
  Agenda(int device, const Registry& registry, const Predictor& predictor)
      : device_(device), registry_(registry), predictor_(predictor) {}

  // This needs no lock.
  bool is_kept() const { return is_kept_.load(std::memory_order_relaxed); }
  void set_kept(bool is_kept);
  // Puts a storage where its state says, which may be nowhere.
  void update(Storage& storage);
  void remove(Storage& storage);
  // Renews every prediction if the forecast has changed, or if they are older than so many ticks. Says whether it did.
  bool refresh(Tick oldest);

  // Those that have a block, and their bytes.
  const Queue& in_vram() const { return in_vram_; }
  Bytes bytes_in_vram() const { return bytes_in_vram_; }
  Bytes bytes_arriving() const { return bytes_arriving_; }
  const Queue& away() const { return away_; }

 private:
  void insert(Storage& storage);

  const int device_;
  const Registry& registry_;
  const Predictor& predictor_;
  std::atomic<bool> is_kept_{false};
  Queue in_vram_;
  Queue away_;
  Bytes bytes_in_vram_ = 0;
  Bytes bytes_arriving_ = 0;
  Tick refreshed_at_ = 0;
  std::uint64_t version_ = 0;
  std::vector<Storage*> changed_;
};

}  // namespace mmgp::paging
