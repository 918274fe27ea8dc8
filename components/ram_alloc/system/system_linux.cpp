#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <optional>

#include "components/ram_alloc/system/system.h"

namespace mmgp::ram {
namespace {

// This is MREMAP_DONTUNMAP, which old headers lack. Without it, another thread's mmap could take the source's
// addresses.
constexpr int kKeepSourceMapped = 4;

class Linux final : public System {
 public:
  bool rations_addresses() override {
    rlimit limit{};
    return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  }

  // MAP_NORESERVE is left out, so that the system's overcommit policy judges a commit as it judges malloc.
  Range reserve(Bytes size) override {
    void* begin = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return begin == MAP_FAILED ? Range{} : Range::of(address_of(begin), size);
  }

  bool unreserve(Range range) override { return munmap(pointer_to(range.begin), range.size()) == 0; }

  bool commit(Range range) override {
    if (mprotect(pointer_to(range.begin), range.size(), PROT_READ | PROT_WRITE) != 0) return false;
    madvise(pointer_to(range.begin), range.size(), MADV_HUGEPAGE);
    return true;
  }

  // After MADV_DONTNEED the page tables would stay, and the kernel could refill the range to make a huge page.
  bool decommit(Range range) override {
    return mmap(pointer_to(range.begin), range.size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
           MAP_FAILED;
  }

  bool discard(Range range) override { return madvise(pointer_to(range.begin), range.size(), MADV_DONTNEED) == 0; }

  bool can_move() override {
    if (!can_move_) can_move_ = try_a_move();
    return *can_move_;
  }

  bool move(Range from, Address to) override {
    return mremap(pointer_to(from.begin), from.size(), from.size(), MREMAP_MAYMOVE | MREMAP_FIXED | kKeepSourceMapped,
                  pointer_to(to)) != MAP_FAILED;
  }

 private:
  // Tests whether mremap supports MREMAP_DONTUNMAP, which came with Linux 5.7.
  bool try_a_move() {
    const Range both = reserve(2 * page_size());
    if (both.empty()) return false;
    const Range first = Range::of(both.begin, page_size());
    const bool moved = commit(both) && move(first, first.end);
    unreserve(moved ? both : first);
    return moved;
  }

  std::optional<bool> can_move_;
};

}  // namespace

std::unique_ptr<System> this_system() { return std::make_unique<Linux>(); }

bool watch_forks(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  return pthread_atfork(before, in_parent, in_child) == 0;
}

}  // namespace mmgp::ram
