#pragma once

#include <stdexcept>
#include <string>

namespace mmgp {

[[noreturn]] inline void invariant_broken(const char* condition, const char* file, int line) {
  throw std::logic_error(std::string("internal error at ") + file + ":" + std::to_string(line) + ": " + condition);
}

}  // namespace mmgp

// MMGP_CHECK is on in every build: stopping is better than handing out a byte twice.
#define MMGP_CHECK(condition) ((condition) ? void() : ::mmgp::invariant_broken(#condition, __FILE__, __LINE__))
