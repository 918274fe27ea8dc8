// Conversions between PyTorch's types and the C ABI's.
#pragma once

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <vector>

#include "components/vmm_alloc/api/vmm_alloc.h"
#include "components/vmm_alloc/torch/compat.h"

namespace mmgp::binding {

inline void check(mmgp_result result) {
  TORCH_CHECK_WITH(OutOfMemoryError, result != MMGP_OUT_OF_MEMORY, mmgp_last_error());
  TORCH_CHECK(result == MMGP_OK, "mmgp: ", mmgp_last_error());
}

// Runs the body of a callback, and reports its exceptions through mmgp_fail_callback. The core may come from another
// compiler, so no exception of ours may reach it.
template <class Body>
auto shielded(Body body) noexcept -> decltype(body()) {
  try {
    return body();
  } catch (const c10::Error& error) {
    mmgp_fail_callback(error.what_without_backtrace());
  } catch (const std::exception& error) {
    mmgp_fail_callback(error.what());
  } catch (...) {
    mmgp_fail_callback("a callback threw an unknown exception");
  }
  return {};
}

inline std::uint64_t number(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }
inline void* pointer_to(std::uint64_t address) { return reinterpret_cast<void*>(address); }
inline cudaStream_t stream_at(std::uint64_t handle) { return static_cast<cudaStream_t>(pointer_to(handle)); }

inline mmgp_pool to_c(PoolId pool) { return {pool.first, pool.second}; }
inline PoolId to_torch(mmgp_pool pool) { return {pool.first, pool.second}; }

inline c10::DeviceIndex current_device() {
  c10::DeviceIndex device = 0;
  C10_CUDA_CHECK(c10::cuda::GetDevice(&device));
  return device;
}

// PyTorch never destroys its own streams. Their ids are 0 or odd, and an external stream's id is its even handle.
inline mmgp_stream describe(c10::cuda::CUDAStream stream) {
  const bool permanent = stream.id() == 0 || (stream.id() & 1) != 0;
  return {number(stream.stream()), stream.device_index(), permanent ? 1 : 0};
}

inline mmgp_stream current_stream(c10::DeviceIndex device) { return describe(c10::cuda::getCurrentCUDAStream(device)); }

// Collects the items that mmgp_list_pools or mmgp_list_pieces visits.
template <class Item>
std::vector<Item> listed(mmgp_result (*list)(mmgp_allocator*, int32_t, void (*)(void*, const Item*), void*),
                         mmgp_allocator* core, int device) {
  std::vector<Item> all;
  const auto append = [](void* into, const Item* item) {
    shielded([&] { return &static_cast<std::vector<Item>*>(into)->emplace_back(*item); });
  };
  check(list(core, device, append, &all));
  return all;
}

}  // namespace mmgp::binding
