// Pages are not exported on Windows, where PyTorch does not support sharing CUDA tensors. So no channel ever opens.
#include <windows.h>

#include <stdexcept>

#include "components/vmm_alloc/driver/channel.h"

namespace mmgp::os {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error("on Windows, only a tensor that was made inside mmgp.plain_allocations() can be shared");
}

}  // namespace

File::~File() {
  if (handle_ != kNoFile) CloseHandle(reinterpret_cast<HANDLE>(handle_));
}

Channel Channel::connect(const std::string& /*name*/) { refuse(); }

void Channel::send(const void* /*message*/, std::size_t /*size*/, FileHandle /*attached*/) const { refuse(); }

File Channel::receive(void* /*message*/, std::size_t /*size*/) const { refuse(); }

Listener::Listener(const std::string& /*name*/, std::function<void(const Channel&)> serve) : serve_(std::move(serve)) {
  refuse();
}

Listener::~Listener() = default;

}  // namespace mmgp::os
