// Runs a recorded job through the pager, on a simulated GPU where work takes time.
#pragma once

#include <vector>

#include "components/base/units.h"

namespace mmgp::paging {

// These two are described in api/vmm_alloc.h, as mmgp_record and mmgp_estimate.
struct Record {
  std::uint64_t kind;
  std::uint64_t numbers[6];
};

struct Estimate {
  double seconds = 0;
  double seconds_with_room = 0;
  double seconds_waited = 0;
  double driver_seconds = 0;
  Bytes moved_out = 0;
  Bytes moved_in = 0;
  Bytes used_in_place = 0;
  Bytes peak_paged_out = 0;
  Bytes ram = 0;
};

// Plays the job `runs` times in one process, and describes the last run. It throws OutOfMemory if even RAM is too
// short.
Estimate estimate(const Record* records, std::size_t count, Bytes vram, double bus_rate, int runs);

}  // namespace mmgp::paging
