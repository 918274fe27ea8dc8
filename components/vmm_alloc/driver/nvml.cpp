#include "components/vmm_alloc/driver/nvml.h"

#include <algorithm>
#include <cstring>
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
  Bytes used;  // All bits are set if the system does not report the usage.
  unsigned instances[2];
};

// Calls the NVML function of this name, and says whether it exists and succeeded.
template <class... Arguments>
bool call(const char* name, Arguments... arguments) {
  static void* const library = os::open_nvml_library();
  void* function = library ? os::find_symbol(library, name) : nullptr;
  return function && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

// Finds a device by its UUID, because NVML numbers the devices differently from CUDA.
void* handle_of(const Uuid& gpu) {
  static const bool started = call("nvmlInit_v2");
  std::string name;
  for (std::size_t i = 0; i < gpu.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) name += '-';
    for (const int digit : {gpu[i] / 16, gpu[i] % 16}) name += "0123456789abcdef"[digit];
  }
  void* handle = nullptr;
  for (const std::string kind : {"GPU", "MIG"}) {
    if (started && call("nvmlDeviceGetHandleByUUID", (kind + name).c_str(), &handle)) return handle;
  }
  return nullptr;
}

// Drivers 535.43 to 535.86 add eight bytes to each entry. That shows in how much of the buffer they write.
std::vector<Process> processes_of(void* handle, const char* list) {
  constexpr unsigned kMostProcesses = 1024;
  constexpr std::size_t kWideEntry = sizeof(Process) + 8;
  constexpr unsigned char kUnwritten = 0xa5;
  std::vector<unsigned char> buffer((kMostProcesses + 1) * kWideEntry, kUnwritten);
  unsigned count = kMostProcesses;
  if (!handle || !call(list, handle, &count, buffer.data()) || count > kMostProcesses) return {};
  const auto is_written = [&](std::size_t from, std::size_t to) {
    return std::any_of(&buffer[from], &buffer[to], [&](unsigned char byte) { return byte != kUnwritten; });
  };
  const std::size_t wide_end = count * kWideEntry;
  const bool is_wide = is_written(count * sizeof(Process), wide_end) && !is_written(wide_end, wide_end + 8);
  std::vector<Process> processes(count);
  for (std::size_t i = 0; i < count; ++i) {
    std::memcpy(&processes[i], &buffer[i * (is_wide ? kWideEntry : sizeof(Process))], sizeof(Process));
  }
  return processes;
}

}  // namespace

std::optional<Bytes> free_memory(const Uuid& gpu) {
  MemoryInfo memory{};
  void* handle = handle_of(gpu);
  return handle && call("nvmlDeviceGetMemoryInfo", handle, &memory) ? std::optional(memory.free) : std::nullopt;
}

std::optional<OtherProcessUsage> other_process_usage(const Uuid& gpu) {
  void* handle = handle_of(gpu);
  std::map<unsigned, Bytes> used;  // A process may be in both lists.
  for (const char* list : {"nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetGraphicsRunningProcesses_v3"}) {
    for (const Process& process : processes_of(handle, list)) used[process.id] = process.used;
  }
  if (used.empty()) return std::nullopt;
  // In a container, NVML may know this process by another number.
  if (used.size() == 1) return OtherProcessUsage{};
  OtherProcessUsage others;
  others.includes_this_one = used.erase(os::process_id()) == 0;
  for (const auto& [id, bytes] : used) {
    if (bytes == ~Bytes{0}) return std::nullopt;
    others.bytes += bytes;
  }
  return others;
}

}  // namespace mmgp::nvml
