// The functions that PyTorch's CUDAPluggableAllocator takes. Their signatures are PyTorch's, so they have no handle,
// and they report failure by throwing: these are the only exceptions that leave the library.
#include <functional>
#include <stdexcept>

#include "components/vmm_alloc/api/boundary.h"

namespace {

using TorchPool = std::pair<unsigned long long, unsigned long long>;
using Filter = std::function<bool(void* stream)>;

mmgp_allocator* attached = nullptr;
void (*throw_out_of_memory)(const char*) = nullptr;

void check(mmgp_result result) {
  if (result == MMGP_OK) return;
  if (result != MMGP_OUT_OF_MEMORY) throw std::runtime_error(std::string("mmgp: ") + mmgp_last_error());
  if (throw_out_of_memory) throw_out_of_memory(mmgp_last_error());
  throw std::runtime_error(mmgp_last_error());
}

std::uint64_t number(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

// The hook does not say whose a stream is, so any but the default one may be destroyed.
mmgp_stream describe(const void* stream, int device) { return {number(stream), device, stream ? 0 : 1}; }

// The hook does not pass on PyTorch's requests for peer access, so the devices in use get it wherever it can be had.
void introduce(int device) {
  static std::array<std::once_flag, mmgp::kMaxDevices> introduced;
  std::call_once(introduced.at(static_cast<std::size_t>(device)), [&] {
    for (int other = 0; other < mmgp::kMaxDevices; ++other) {
      if (other == device || !attached->core.device_if_used(other)) continue;
      mmgp_enable_peer(attached, device, other);
      mmgp_enable_peer(attached, other, device);
    }
  });
}

}  // namespace

extern "C" {

// Comes before all the others. `thrower` is oom_error's function, or null.
MMGP_API void mmgp_plugin_attach(mmgp_allocator* allocator, void (*thrower)(const char*)) {
  attached = allocator;
  throw_out_of_memory = thrower;
}

MMGP_API void* mmgp_plugin_allocate(std::size_t size, int device, void* stream) {
  if (size == 0) return nullptr;
  static thread_local bool adopted = false;
  if (!adopted) check(mmgp_adopt_thread(attached, device));
  adopted = true;
  mmgp_receipt receipt;
  check(mmgp_allocate(attached, size, describe(stream, device), &receipt));
  introduce(device);
  return reinterpret_cast<void*>(receipt.address);
}

MMGP_API void mmgp_plugin_free(void* pointer, std::size_t /*size*/, int /*device*/, void* /*stream*/) {
  mmgp_receipt receipt;
  check(mmgp_free(attached, number(pointer), &receipt));
}

// PyTorch also passes on tensors that came from elsewhere. It does not name the stream's device, and every device's
// default stream has the same handle, so that one is recorded on all devices that are in use.
MMGP_API void mmgp_plugin_record_stream(void* pointer, void* stream) {
  mmgp_piece block;
  if (mmgp_find_block(attached, number(pointer), &block) != MMGP_OK) return;
  check(mmgp::api::with_core(attached, [&](mmgp::Allocator& allocator) {
    const mmgp::Address address{block.address};
    const mmgp::StreamHandle handle{number(stream)};
    if (handle > mmgp::kPerThreadStream) {
      int device = 0;
      mmgp::Driver& driver = allocator.driver();
      mmgp::check(driver, driver.device_of(handle, &device), "tell a stream's device");
      return allocator.record_stream(address, {device, handle, false});
    }
    for (int device = 0; device < mmgp::kMaxDevices; ++device) {
      if (allocator.device_if_used(device)) allocator.record_stream(address, {device, handle, true});
    }
  }));
}

MMGP_API void mmgp_plugin_empty_cache() { check(mmgp_empty_cache(attached)); }

MMGP_API void mmgp_plugin_set_fraction(double fraction, int device) {
  check(mmgp_set_fraction(attached, device, fraction));
}

MMGP_API void mmgp_plugin_begin_pool(int device, TorchPool pool, Filter filter) {
  const auto takes = [](void* context, std::uint64_t stream) -> int32_t {
    return (*static_cast<Filter*>(context))(reinterpret_cast<void*>(stream)) ? 1 : 0;
  };
  const auto drop = [](void* context) { delete static_cast<Filter*>(context); };
  check(mmgp_open_route(attached, device, {pool.first, pool.second},
                        {new Filter(std::move(filter)), takes, drop, 1, {}}));
}

MMGP_API void mmgp_plugin_end_pool(int device, TorchPool pool) {
  check(mmgp_close_route(attached, device, {pool.first, pool.second}));
}

MMGP_API void mmgp_plugin_release_pool(int device, TorchPool pool) {
  check(mmgp_release_pool(attached, device, {pool.first, pool.second}));
}
}
