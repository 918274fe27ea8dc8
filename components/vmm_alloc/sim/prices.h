// What driver calls cost, in microseconds: straight lines through measurements on an H100 with driver 580.
#pragma once

#include "components/base/units.h"

namespace mmgp::sim::price {

constexpr double in_mib(Bytes size) { return static_cast<double>(size) / MiB; }

constexpr double create(Bytes page) { return 8.9 + 0.04 * in_mib(page); }
// The price of mapping includes the page's share of setting access.
constexpr double map(Bytes page) { return 26.0 + 0.05 * in_mib(page); }
constexpr double release(Bytes page) { return 9.6 + 0.42 * in_mib(page); }
constexpr double pin(Bytes size) { return 236.0 * in_mib(size); }
constexpr double kUnmap = 18.0;

// The prices below are estimates, not measurements.
constexpr double kAddressCall = 10.0;
constexpr double kMemoryInfo = 10.0;
constexpr double kStreamCall = 1.0;
constexpr double kCopyCall = 4.0;

}  // namespace mmgp::sim::price
