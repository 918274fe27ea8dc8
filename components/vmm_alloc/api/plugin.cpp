#include "components/vmm_alloc/api/plugin.h"

#include "components/vmm_alloc/api/boundary.h"
#include "components/vmm_alloc/api/cxx_runtime.h"

namespace {

mmgp_allocator* attached = nullptr;
void (*throw_out_of_memory)(const char*) = nullptr;

void check(mmgp_result result) {
  if (result == MMGP_OK) return;
  if (result == MMGP_OUT_OF_MEMORY && throw_out_of_memory) throw_out_of_memory(mmgp_last_error());
  char text[sizeof mmgp::api::last_error + 8];
  std::snprintf(text, sizeof text, "%s%s", result == MMGP_OUT_OF_MEMORY ? "" : "mmgp: ", mmgp_last_error());
  mmgp::host::throw_runtime_error(text);
}

std::uint64_t number(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

// PyTorch's plug-in hook does not say who owns a stream, so any but the default stream may be destroyed.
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

void mmgp_plugin_attach(mmgp_allocator* allocator, void (*thrower)(const char*)) {
  attached = allocator;
  throw_out_of_memory = thrower;
}

void* mmgp_plugin_allocate(std::size_t size, int device, void* stream) {
  if (size == 0) return nullptr;
  static thread_local bool adopted = false;
  if (!adopted) check(mmgp_adopt_thread(attached, device));
  adopted = true;
  mmgp_receipt receipt;
  check(mmgp_allocate(attached, size, describe(stream, device), &receipt));
  introduce(device);
  return reinterpret_cast<void*>(receipt.address);
}

void mmgp_plugin_free(void* pointer, std::size_t /*size*/, int /*device*/, void* /*stream*/) {
  mmgp_receipt receipt;
  check(mmgp_free(attached, number(pointer), &receipt));
}

// PyTorch also passes on tensors that came from elsewhere. It does not name the stream's device, and every device's
// default stream has the same handle, so that one is recorded on all devices that are in use.
void mmgp_plugin_record_stream(void* pointer, void* stream) {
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

void mmgp_plugin_empty_cache() { check(mmgp_empty_cache(attached)); }

void mmgp_plugin_set_fraction(double fraction, int device) { check(mmgp_set_fraction(attached, device, fraction)); }

void mmgp_plugin_begin_pool(int device, mmgp_pool pool, void* filter) {
  mmgp_route route{};
  check(mmgp::api::guarded([&] { route = mmgp::host::route_of(filter); }));
  check(mmgp_open_route(attached, device, pool, route));
}

void mmgp_plugin_end_pool(int device, mmgp_pool pool) { check(mmgp_close_route(attached, device, pool)); }

void mmgp_plugin_release_pool(int device, mmgp_pool pool) { check(mmgp_release_pool(attached, device, pool)); }
