// Uses the hooks of PyTorch's allocator that have no Python form.
#include <c10/cuda/CUDACachingAllocator.h>

#include <map>

namespace {

namespace api = c10::cuda::CUDACachingAllocator;

std::map<int, std::size_t> bytes_by_action;
void* spare = nullptr;

struct FreeTheSpare final : c10::FreeMemoryCallback {
  bool Execute() override {
    void* freed = std::exchange(spare, nullptr);
    api::raw_delete(freed);
    return freed != nullptr;
  }
};

}  // namespace

namespace c10 {
REGISTER_FREE_MEMORY_CALLBACK("free_the_spare", FreeTheSpare)
}

extern "C" {

void track() {
  api::attachAllocatorTraceTracker([](const api::TraceEntry& entry) { bytes_by_action[entry.action_] += entry.size_; });
}
std::size_t tracked_bytes(const char* action) {
  using Entry = api::TraceEntry;
  const std::map<std::string, Entry::Action> actions{{"alloc", Entry::ALLOC},
                                                     {"free_completed", Entry::FREE_COMPLETED},
                                                     {"segment_alloc", Entry::SEGMENT_ALLOC},
                                                     {"segment_map", Entry::SEGMENT_MAP},
                                                     {"segment_unmap", Entry::SEGMENT_UNMAP}};
  return bytes_by_action[actions.at(action)];
}
void keep_spare(std::size_t size) { spare = api::raw_alloc(size); }
}
