#include "components/vmm_alloc/driver/nvml.h"

#include <map>
#include <vector>

#include "components/vmm_alloc/driver/os.h"

namespace mmgp::nvml {
namespace {

struct MemoryInfo {
  Bytes total, free, used;
};

struct Process {
  unsigned id;
  Bytes used;  // All ones if the system does not say.
  unsigned instances[2];
};

// Whether it exists and succeeds.
template <class... Arguments>
bool call(const char* name, Arguments... arguments) {
  static void* const library = os::open_nvml_library();
  void* function = library ? os::find_symbol(library, name) : nullptr;
  return function && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

// By UUID, because NVML numbers the devices in its own way.
void* handle_of(const Uuid& gpu) {
  static const bool started = call("nvmlInit_v2");
  std::string name = "GPU";
  for (std::size_t i = 0; i < gpu.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) name += '-';
    for (const int digit : {gpu[i] / 16, gpu[i] % 16}) name += "0123456789abcdef"[digit];
  }
  void* handle = nullptr;
  return started && call("nvmlDeviceGetHandleByUUID", name.c_str(), &handle) ? handle : nullptr;
}

}  // namespace

std::optional<Bytes> free_memory(const Uuid& gpu) {
  MemoryInfo memory{};
  void* handle = handle_of(gpu);
  return handle && call("nvmlDeviceGetMemoryInfo", handle, &memory) ? std::optional(memory.free) : std::nullopt;
}

std::optional<Tenants> tenants(const Uuid& gpu) {
  void* handle = handle_of(gpu);
  std::map<unsigned, Bytes> used;  // A process may be in both lists.
  for (const char* list : {"nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetGraphicsRunningProcesses_v3"}) {
    std::vector<Process> processes(1024);
    auto count = static_cast<unsigned>(processes.size());
    if (!handle || !call(list, handle, &count, processes.data())) continue;
    for (unsigned i = 0; i < count; ++i) used[processes.at(i).id] = processes[i].used;
  }
  if (used.empty()) return std::nullopt;
  // In a container, NVML may know this process by another number.
  if (used.size() == 1) return Tenants{};
  Tenants others;
  others.includes_this_one = used.erase(os::process_id()) == 0;
  for (const auto& [id, bytes] : used) {
    if (bytes == ~Bytes{0}) return std::nullopt;
    others.bytes += bytes;
  }
  return others;
}

}  // namespace mmgp::nvml
