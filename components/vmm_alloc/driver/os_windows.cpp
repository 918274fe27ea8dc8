#include <windows.h>
// The headers below need windows.h first.
#include <dxgi1_4.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "components/vmm_alloc/driver/os.h"

namespace mmgp::os {
namespace {

// Loads a system library, never from the working folder or the PATH, where anyone could have put one.
void* open_system_library(const wchar_t* name) { return LoadLibraryExW(name, nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32); }

IDXGIAdapter3* open_adapter(const Adapter& adapter) {
  void* dxgi = open_system_library(L"dxgi.dll");
  const auto create =
      reinterpret_cast<decltype(&CreateDXGIFactory1)>(dxgi ? find_symbol(dxgi, "CreateDXGIFactory1") : nullptr);
  void* factory = nullptr;
  if (!create || FAILED(create(__uuidof(IDXGIFactory4), &factory))) return nullptr;
  LUID luid;
  std::memcpy(&luid, adapter.luid.data(), sizeof luid);
  void* found = nullptr;
  const HRESULT result = static_cast<IDXGIFactory4*>(factory)->EnumAdapterByLuid(luid, __uuidof(IDXGIAdapter3), &found);
  static_cast<IDXGIFactory4*>(factory)->Release();
  return SUCCEEDED(result) ? static_cast<IDXGIAdapter3*>(found) : nullptr;
}

// Returns null if Windows does not know the adapter. Adapters are never released, since DXGI must not be called while
// the process ends.
IDXGIAdapter3* adapter_of(const Adapter& adapter) {
  static auto* const mutex = new std::mutex;
  static auto* const opened = new std::map<decltype(adapter.luid), IDXGIAdapter3*>;
  const std::lock_guard lock(*mutex);
  const auto [entry, is_new] = opened->try_emplace(adapter.luid);
  if (is_new) entry->second = open_adapter(adapter);
  return entry->second;
}

}  // namespace

void* open_cuda_library() { return open_system_library(L"nvcuda.dll"); }

void* open_nvml_library() {
  if (void* library = open_system_library(L"nvml.dll")) return library;
  wchar_t folder[MAX_PATH];  // Older drivers keep NVML under Program Files.
  const DWORD length = GetEnvironmentVariableW(L"ProgramW6432", folder, MAX_PATH);
  if (length == 0 || length >= MAX_PATH) return nullptr;
  return open_system_library((std::wstring(folder) + L"\\NVIDIA Corporation\\NVSMI\\nvml.dll").c_str());
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

std::chrono::steady_clock::time_point coarse_now() { return std::chrono::steady_clock::now(); }

unsigned process_id() { return GetCurrentProcessId(); }

unsigned usable_cores() { return std::max(std::thread::hardware_concurrency(), 1U); }

bool has_wddm() { return true; }

bool rations_addresses() { return false; }

std::optional<Bytes> budget_left(const Adapter& adapter) {
  IDXGIAdapter3* dxgi = adapter_of(adapter);
  UINT node = 0;
  for (unsigned mask = adapter.node_mask; mask > 1; mask >>= 1) ++node;
  DXGI_QUERY_VIDEO_MEMORY_INFO info{};
  if (!dxgi || FAILED(dxgi->QueryVideoMemoryInfo(node, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, &info))) return std::nullopt;
  return excess(info.Budget, info.CurrentUsage);
}

// Large pages need a privilege that users do not have.
Range map_ram(Bytes size, InChild /*child*/) {
  void* begin = VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  return begin ? Range::of(Address{reinterpret_cast<std::uintptr_t>(begin)}, size) : Range{};
}

void unmap_ram(Range range) { VirtualFree(reinterpret_cast<void*>(raw(range.begin)), 0, MEM_RELEASE); }

void watch_process() {}  // Windows has no fork, and itself tracks whether the process is exiting.

bool forked() { return exiting(); }

bool exiting() {
  static void* const question = find_symbol(GetModuleHandleW(L"ntdll.dll"), "RtlDllShutdownInProgress");
  return question && reinterpret_cast<BOOLEAN(NTAPI*)()>(question)() != 0;
}

}  // namespace mmgp::os
