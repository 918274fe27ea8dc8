#include <dlfcn.h>

#include <cstdint>
#include <functional>
#include <stdexcept>

#include "components/vmm_alloc/api/cxx_runtime.h"

namespace mmgp::host {

// An exception that one copy of libstdc++ throws and another catches leaves std::uncaught_exceptions wrong in both.
void throw_runtime_error(const char* text) {
  void* shared = dlopen("libstdc++.so.6", RTLD_NOW | RTLD_NOLOAD);
  void* thrower = shared ? dlsym(shared, "_ZSt21__throw_runtime_errorPKc") : nullptr;
  if (thrower) reinterpret_cast<void (*)(const char*)>(thrower)(text);
  throw std::runtime_error(text);
}

// std::function has the same layout in both of libstdc++'s ABIs, and the caller destroys the argument.
mmgp_route route_of(void* filter) {
  using Filter = std::function<bool(void* stream)>;
  const auto takes = [](void* context, std::uint64_t stream) -> int32_t {
    return (*static_cast<Filter*>(context))(reinterpret_cast<void*>(stream)) ? 1 : 0;
  };
  const auto drop = [](void* context) { delete static_cast<Filter*>(context); };
  return {new Filter(std::move(*static_cast<Filter*>(filter))), takes, drop, 1, {}};
}

}  // namespace mmgp::host
