#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "components/vmm_alloc/driver/os.h"

namespace mmgp::os {
namespace {

std::atomic<bool> in_child{false};
std::atomic<bool> in_exit{false};

}  // namespace

void* open_cuda_library() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

void watch_process() {
  static const bool watching =
      pthread_atfork(nullptr, nullptr, [] { in_child = true; }) == 0 && std::atexit([] { in_exit = true; }) == 0;
  if (!watching) throw std::bad_alloc();
}

bool forked() { return in_child.load(std::memory_order_relaxed); }

bool exiting() { return in_exit.load(std::memory_order_relaxed); }

}  // namespace mmgp::os
