#include "components/vmm_alloc/torch/sharing.h"

namespace mmgp::binding {

torch_api::ShareableHandle share_block(const BackendState& state, void* pointer) {
  if (state.is_earlier(pointer)) return state.earlier.get().shareIpcHandle(pointer);
  mmgp_shared shared;
  check(mmgp_share(state.core, number(pointer), &shared));
  return {static_cast<std::ptrdiff_t>(shared.offset), std::string(shared.handle, shared.size)};
}

std::shared_ptr<void> open_shared_block(BackendState& state, std::string handle) {
  // The earlier allocator opens this release's own formats.
  if (!mmgp_is_ticket(handle.data(), handle.size()))
    return state.earlier.started(state.device_count).getIpcDevPtr(std::move(handle));
  const DeviceIndex device = current_device();
  std::uint64_t address = 0;
  check(mmgp_open_ticket(state.core, device, handle.data(), handle.size(), &address));
  // If closing fails, the pages stay mapped until the device is next synchronised.
  return {pointer_to(address),
          [core = state.core, device](void* opened) { mmgp_close_ticket(core, device, number(opened)); }};
}

}  // namespace mmgp::binding
