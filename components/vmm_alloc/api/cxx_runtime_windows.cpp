#include <windows.h>

#include <cstdint>
#include <functional>
#include <stdexcept>

#include "components/vmm_alloc/api/cxx_runtime.h"
#include "components/vmm_alloc/driver/os.h"

namespace mmgp::host {
namespace {

// MSVC's std::function, whose layout has been fixed since Visual Studio 2015. A small target lies inside it.
struct Target {
  struct Methods {
    Target* (*copy)(const Target* self, void* place);
    Target* (*move)(Target* self, void* place);
    bool (*call)(Target* self, void** stream);
    const void* (*type)(const Target* self);
    void (*destroy)(Target* self, bool on_heap);
  };
  const Methods* methods;
};

struct MsvcFunction {
  bool is_small() const { return static_cast<const void*>(target) == place; }
  void destroy() const { target->methods->destroy(target, !is_small()); }

  alignas(8) char place[56];
  Target* target;
};

#ifdef _MSC_VER
static_assert(sizeof(MsvcFunction) == sizeof(std::function<bool(void*)>));
#endif

}  // namespace

void throw_runtime_error(const char* text) {
  HMODULE runtime = GetModuleHandleW(L"msvcp140.dll");
  void* thrower = runtime ? os::find_symbol(runtime, "?_Xruntime_error@std@@YAXPEBD@Z") : nullptr;
  if (thrower) reinterpret_cast<void (*)(const char*)>(thrower)(text);
  throw std::runtime_error(text);
}

// Under MSVC's convention, the function that is called destroys its arguments.
mmgp_route route_of(void* filter) {
  const auto* given = static_cast<const MsvcFunction*>(filter);
  auto* kept = new MsvcFunction{{}, given->target};
  if (given->is_small()) {
    kept->target = given->target->methods->move(given->target, kept->place);
    given->destroy();
  }
  const auto takes = [](void* context, std::uint64_t stream) -> int32_t {
    Target* target = static_cast<MsvcFunction*>(context)->target;
    void* argument = reinterpret_cast<void*>(stream);
    return target->methods->call(target, &argument) ? 1 : 0;
  };
  const auto drop = [](void* context) {
    static_cast<MsvcFunction*>(context)->destroy();
    delete static_cast<MsvcFunction*>(context);
  };
  return {kept, takes, drop, 1, {}};
}

}  // namespace mmgp::host
