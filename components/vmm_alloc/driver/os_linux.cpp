#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "components/vmm_alloc/driver/os.h"

namespace mmgp::os {
namespace {

constexpr Bytes kHugePage = 2 * MiB;

std::atomic<bool> in_child{false};
std::atomic<bool> in_exit{false};

}  // namespace

void* open_cuda_library() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL); }

void* open_nvml_library() { return dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

unsigned process_id() { return static_cast<unsigned>(getpid()); }

unsigned usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? static_cast<unsigned>(CPU_COUNT(&cores)) : 1;
}

bool is_wsl() { return access("/dev/dxg", F_OK) == 0; }

Bytes page_size() { return static_cast<Bytes>(sysconf(_SC_PAGESIZE)); }

Range map_ram(Bytes size) {
  const Bytes slack = size >= kHugePage ? kHugePage : 0;
  void* start = mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return {};
  const Range got = Range::of(Address{reinterpret_cast<std::uintptr_t>(start)}, size + slack);
  madvise(start, got.size(), MADV_DONTFORK);  // A fork would copy pinned pages at once.
  if (slack == 0) return got;
  const Range aligned = Range::of(Address{round_up(raw(got.begin), kHugePage)}, size);
  unmap_ram({got.begin, aligned.begin});
  unmap_ram({aligned.end, got.end});
  madvise(reinterpret_cast<void*>(raw(aligned.begin)), size, MADV_HUGEPAGE);
  return aligned;
}

void unmap_ram(Range range) {
  if (!range.empty()) munmap(reinterpret_cast<void*>(raw(range.begin)), range.size());
}

void watch_process() {
  static const bool watching =
      pthread_atfork(nullptr, nullptr, [] { in_child = true; }) == 0 && std::atexit([] { in_exit = true; }) == 0;
  if (!watching) throw std::bad_alloc();
}

bool forked() { return in_child.load(std::memory_order_relaxed); }

bool exiting() { return in_exit.load(std::memory_order_relaxed); }

}  // namespace mmgp::os
