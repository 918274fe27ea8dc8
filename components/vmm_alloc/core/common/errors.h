// The ways in which an operation of the core fails. The C ABI turns each into a result code.
#pragma once

#include <stdexcept>
#include <string>

#include "components/base/check.h"
#include "components/vmm_alloc/driver/driver.h"

namespace mmgp {

struct DriverError : std::runtime_error {
  DriverError(Status code, const std::string& text) : std::runtime_error(text), status(code) {}
  Status status;
};

// From a device, the text only says why RAM did not help, if that was tried. The allocator writes the whole message.
struct OutOfMemory : std::runtime_error {
  OutOfMemory(const std::string& text, Bytes wanted, bool could = false)
      : std::runtime_error(text), size(wanted), could_spill(could) {}
  Bytes size;
  bool could_spill;
};

// `step` completes "the driver could not ...".
inline void check(Driver& driver, Status status, const char* step) {
  if (status != Status::kOk) {
    throw DriverError(status, std::string("the driver could not ") + step + " (" + driver.describe(status) + ")");
  }
}

// Returns the result of `attempt`, or nothing if the driver is out of memory. That can happen at any time, because the
// driver's figure of free memory includes what it needs itself, and other processes may take some.
template <class Attempt>
auto unless_short(Attempt attempt) -> decltype(attempt()) {
  try {
    return attempt();
  } catch (const DriverError& error) {
    if (error.status != Status::kOutOfMemory) throw;
    return {};
  }
}

}  // namespace mmgp
