#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <ctime>
#include <map>
#include <new>
#include <utility>

#include "components/base/mutex.h"
#include "components/vmm_alloc/driver/os.h"

namespace mmgp::os {
namespace {

std::atomic<bool> in_child{false};
std::atomic<bool> in_exit{false};

// These track the ranges from `map_ram`. A forked child does not inherit their pages, but does inherit pointers to
// them.
Mutex uninherited_mutex;
std::map<Address, Bytes>& uninherited() MMGP_REQUIRES(uninherited_mutex) {
  static auto* const ranges = new std::map<Address, Bytes>;  // Tensors may outlive the statics.
  return *ranges;
}

void* pointer_to(Address address) { return reinterpret_cast<void*>(raw(address)); }

void unmap(Range range) {
  if (!range.empty()) munmap(pointer_to(range.begin), range.size());
}

void before_fork() MMGP_ACQUIRE(uninherited_mutex) { uninherited_mutex.lock(); }
void resume_parent() MMGP_RELEASE(uninherited_mutex) { uninherited_mutex.unlock(); }

// Reserves the ranges that a forked child did not inherit, so that a pointer into one faults and never leads to the
// child's own memory.
void enter_child() MMGP_RELEASE(uninherited_mutex) {
  in_child = true;
  for (const auto& [begin, size] : std::exchange(uninherited(), {})) {
    void* got = mmap(pointer_to(begin), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (got != MAP_FAILED && got != pointer_to(begin)) munmap(got, size);
  }
  uninherited_mutex.unlock();
}

}  // namespace

void* open_cuda_library() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL); }

void* open_nvml_library() { return dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

std::chrono::steady_clock::time_point coarse_now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::steady_clock::time_point(std::chrono::seconds(now.tv_sec) +
                                               std::chrono::nanoseconds(now.tv_nsec));
}

unsigned process_id() { return static_cast<unsigned>(getpid()); }

unsigned usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? static_cast<unsigned>(CPU_COUNT(&cores)) : 1;
}

bool has_wddm() { return access("/dev/dxg", F_OK) == 0; }

bool rations_addresses() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

std::optional<Bytes> budget_left(const Adapter& /*adapter*/) { return std::nullopt; }

Range map_ram(Bytes size, InChild child) {
  const Bytes slack = size >= kHugePage ? kHugePage : 0;
  const int sharing = child == InChild::kShared ? MAP_SHARED : MAP_PRIVATE;
  void* start = mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return {};
  const Range got = Range::of(Address{reinterpret_cast<std::uintptr_t>(start)}, size + slack);
  const Range kept = slack == 0 ? got : Range::of(Address{round_up(raw(got.begin), kHugePage)}, size);
  unmap({got.begin, kept.begin});
  unmap({kept.end, got.end});
  if (slack > 0) madvise(pointer_to(kept.begin), size, MADV_HUGEPAGE);
  if (child == InChild::kShared) return kept;
  const Lock lock(uninherited_mutex);
  uninherited()[kept.begin] = size;
  madvise(pointer_to(kept.begin), size, MADV_DONTFORK);  // A fork would copy pinned pages at once.
  return kept;
}

void unmap_ram(Range range) {
  {
    const Lock lock(uninherited_mutex);
    uninherited().erase(range.begin);
  }
  unmap(range);
}

void watch_process() {
  static const bool watching =
      pthread_atfork(before_fork, resume_parent, enter_child) == 0 && std::atexit([] { in_exit = true; }) == 0;
  if (!watching) throw std::bad_alloc();
}

bool forked() { return in_child.load(std::memory_order_relaxed); }

bool exiting() { return in_exit.load(std::memory_order_relaxed); }

}  // namespace mmgp::os
