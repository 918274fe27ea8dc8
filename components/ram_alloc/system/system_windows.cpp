#include <windows.h>

#include "components/ram_alloc/system/system.h"

namespace mmgp::ram {
namespace {

// Windows gets ordinary pages, because its large pages need a privilege and cannot be decommitted in part.
class Windows final : public System {
 public:
  bool rations_addresses() override { return false; }

  Range reserve(Bytes size) override {
    void* begin = VirtualAlloc(nullptr, size, MEM_RESERVE, PAGE_NOACCESS);
    return begin ? Range::of(address_of(begin), size) : Range{};
  }

  bool unreserve(Range range) override { return VirtualFree(pointer_to(range.begin), 0, MEM_RELEASE) != 0; }

  bool commit(Range range) override {
    return VirtualAlloc(pointer_to(range.begin), range.size(), MEM_COMMIT, PAGE_READWRITE) != nullptr;
  }

  bool decommit(Range range) override { return VirtualFree(pointer_to(range.begin), range.size(), MEM_DECOMMIT) != 0; }

  bool discard(Range range) override { return decommit(range); }

  bool can_move() override { return false; }
  bool move(Range /*from*/, Address /*to*/) override { return false; }
};

}  // namespace

std::unique_ptr<System> this_system() { return std::make_unique<Windows>(); }

bool watch_forks(void (* /*before*/)(), void (* /*in_parent*/)(), void (* /*in_child*/)()) { return true; }

}  // namespace mmgp::ram
