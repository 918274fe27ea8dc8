// What a C++ extension would do with a storage, and a CPU allocator that puts the CPU in the GPU's place.
#include <c10/core/StorageImpl.h>

#include <cstring>

#include "components/vmm_alloc/api/vmm_alloc.h"

namespace {

mmgp_allocator* core = nullptr;

class OnSimulatedGpu final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    mmgp_receipt receipt;
    TORCH_CHECK(mmgp_allocate(core, size, {0, 0, 1}, &receipt) == MMGP_OK, mmgp_last_error());
    void* address = reinterpret_cast<void*>(receipt.address);
    return {address, address, &free, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free; }
  void copy_data(void* to, const void* from, std::size_t size) const override { std::memcpy(to, from, size); }

 private:
  static void free(void* address) {
    mmgp_receipt receipt;
    mmgp_free(core, reinterpret_cast<std::uintptr_t>(address), &receipt);
  }
};

}  // namespace

extern "C" {

void* take_address(c10::StorageImpl* storage) { return storage->mutable_data(); }

void allocate_cpu_tensors_from(mmgp_allocator* allocator) {
  core = allocator;
  c10::SetAllocator(c10::kCPU, new OnSimulatedGpu, 255);
}
}
