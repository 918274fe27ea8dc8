// What a test asks of the stand-in, through ctypes.
#include <string>

#include "tests/support/stand_in/machine.h"

using namespace stand_in;

extern "C" {

int stand_in_started() { return machine().started ? 1 : 0; }
unsigned stand_in_contexts() { return machine().contexts; }
int stand_in_current_context() { return current_context; }
int stand_in_faults() { return machine().faults; }
int stand_in_calls() { return static_cast<int>(gpu().calls()); }
int stand_in_used_mib(int device) { return static_cast<int>(gpu().used(device) / mmgp::MiB); }

const char* stand_in_first_violation() {
  static std::string first;
  const auto all = gpu().violations();
  first = all.empty() ? "" : all.front();
  return first.c_str();
}

// As a kernel on this device would. Without access, that is a violation.
void stand_in_read(int device, std::uint64_t address, std::uint64_t size) {
  gpu().launch(device, mmgp::kDefaultStream, mmgp::Range::of(mmgp::Address{address}, size), 0);
}

void stand_in_add_neighbour(int mib) {
  mmgp::Address address{};
  gpu().allocate_plain(0, static_cast<mmgp::Bytes>(mib) * mmgp::MiB, &address);
  machine().neighbour = address;
}

void stand_in_set_capturing(std::uint64_t stream, int capturing) {
  gpu().set_capturing(0, mmgp::StreamHandle{stream}, capturing != 0);
}

// The next `times` calls of this method of `Driver` fail.
void stand_in_fail(const char* method, int status, int times) {
  gpu().inject([name = std::string(method), status, times](const char* call) mutable {
    if (name != call || times-- <= 0) return mmgp::Status::kOk;
    ++machine().faults;
    return static_cast<mmgp::Status>(status);
  });
}
}
