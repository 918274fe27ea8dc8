#pragma once

#include <stdexcept>

namespace mmgp::sim {

// Something that a real GPU would punish, now or on a bad day. It never leaves `Gpu`, which notes it.
struct Violation : std::logic_error {
  using std::logic_error::logic_error;
};

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw Violation(otherwise);
}

}  // namespace mmgp::sim
