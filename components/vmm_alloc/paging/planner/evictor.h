// Chooses the storages that leave when room is needed now, and evicts them.
#pragma once

#include "components/vmm_alloc/paging/planner/twin_supply.h"

namespace mmgp::paging {

// Evicting lets go of the pager's lock for a moment, so callers must look again at whatever they had seen.
class Evictor {
 public:
  struct Terms {
    Tick after = 0;  // Only a storage that is needed later than this may leave.
    // If this is set, only a storage whose save is expected to be done within so many seconds may leave.
    std::optional<double> longest_wait{};
  };

  Evictor(Registry& registry, const Predictor& predictor, Agenda& agenda, const Bus& bus, TwinSupply& supply,
          Moves& moves)
      : registry_(registry), predictor_(predictor), agenda_(agenda), bus_(bus), supply_(supply), moves_(moves) {}

  void set_enabled(bool is_enabled) { is_enabled_ = is_enabled; }
  bool is_enabled() const { return is_enabled_; }
  // Returns the bytes of the storages that are needed after a tick. It stops counting at `enough`.
  Bytes evictable(Tick after, Bytes enough) const;
  // Starts the saves that evicting so many bytes would take, so that they overlap with other copies.
  void prepare(Bytes bytes, Terms terms);
  // Evicts so many bytes, or as many as it can, and returns how many.
  Bytes evict(Bytes bytes, Terms terms);

 private:
  std::vector<std::shared_ptr<Storage>> choose_and_save(Bytes bytes, Terms terms);
  Storage* best_victim(Bytes wanted, Terms terms) const;
  bool drop(Storage& storage);

  Registry& registry_;
  const Predictor& predictor_;
  Agenda& agenda_;
  const Bus& bus_;
  TwinSupply& supply_;
  Moves& moves_;
  bool is_enabled_ = false;
  std::uint64_t search_ = 0;
};

}  // namespace mmgp::paging
