// The parts of one device's pager, wired together.
#pragma once

#include "components/vmm_alloc/paging/comparisons.h"
#include "components/vmm_alloc/paging/planner/planner.h"
#include "components/vmm_alloc/paging/use_recorder.h"

namespace mmgp::paging {

struct DeviceParts {
  DeviceParts(Allocator& allocator, int index, Registry& storages, TwinHeap::Source source, std::launch launch)
      : device(allocator.device(index)),
        registry(storages),
        twins(std::move(source), launch),
        bus(allocator.driver(), index, allocator.captures(), costs),
        moves(allocator, index, registry, bus, twins),
        agenda(index, registry, predictor),
        supply(allocator, index, registry, agenda, twins, moves) {}

  Device& device;
  Registry& registry;
  Predictor predictor;
  Costs costs;
  TwinHeap twins;
  Bus bus;
  Moves moves;
  Agenda agenda;
  TwinSupply supply;
  Evictor evictor{registry, predictor, agenda, bus, supply, moves};
  Planner planner{device, predictor, costs, agenda, bus, supply, evictor, moves};
  Comparisons comparisons{agenda};
  std::optional<UseRecorder> recorder;
  // This follows the large allocations and the deaths of storages, and so is a little behind the device's own figure.
  std::atomic<Bytes> allocated{0};
};

}  // namespace mmgp::paging
