// The backend's part in sharing tensors between processes.
#include "components/vmm_alloc/torch/backend.h"

namespace mmgp::binding {

torch_api::ShareableHandle Backend::shareIpcHandle(void* pointer) {
  if (is_earliers(pointer)) return earlier_.get().shareIpcHandle(pointer);
  mmgp_shared shared;
  check(mmgp_share(core_, number(pointer), &shared));
  return {static_cast<std::ptrdiff_t>(shared.offset), std::string(shared.handle, shared.size)};
}

std::shared_ptr<void> Backend::getIpcDevPtr(std::string handle) {
  // The earlier allocator opens this release's own formats.
  if (!mmgp_is_ticket(handle.data(), handle.size()))
    return earlier_.started(device_count_).getIpcDevPtr(std::move(handle));
  const DeviceIndex device = current_device();
  std::uint64_t address = 0;
  check(mmgp_open_ticket(core_, device, handle.data(), handle.size(), &address));
  // If closing fails, the pages stay mapped until the device is next synchronised.
  return {pointer_to(address),
          [core = core_, device](void* opened) { mmgp_close_ticket(core, device, number(opened)); }};
}

}  // namespace mmgp::binding
