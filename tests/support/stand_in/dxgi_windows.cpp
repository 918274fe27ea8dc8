// DXGI's part in the stand-in: the first GPU's budget. What is in use comes from nvcuda.dll's part.
#define CINTERFACE
#include <windows.h>
// These need windows.h first.
#include <dxgi1_4.h>

#include "tests/support/stand_in/machine.h"

namespace {

UINT64 budget = 0;

// Any method that is not set here crashes its caller.
IDXGIAdapter3* adapter() {
  static IDXGIAdapter3Vtbl methods{};
  static IDXGIAdapter3 object{&methods};
  methods.QueryVideoMemoryInfo = [](IDXGIAdapter3*, UINT node, DXGI_MEMORY_SEGMENT_GROUP group,
                                    DXGI_QUERY_VIDEO_MEMORY_INFO* info) {
    const auto used = reinterpret_cast<void*>(GetProcAddress(GetModuleHandleW(L"nvcuda.dll"), "stand_in_used_mib"));
    if (budget == 0 || node != 0 || group != DXGI_MEMORY_SEGMENT_GROUP_LOCAL) return E_INVALIDARG;
    *info = {budget, static_cast<UINT64>(reinterpret_cast<int (*)(int)>(used)(0)) * mmgp::MiB, 0, 0};
    return S_OK;
  };
  return &object;
}

}  // namespace

extern "C" {

// With 0, asking for it fails.
void stand_in_set_budget(int mebibytes) { budget = static_cast<UINT64>(mebibytes) * mmgp::MiB; }

HRESULT WINAPI CreateDXGIFactory1(REFIID, void** factory) {
  static IDXGIFactory4Vtbl methods{};
  static IDXGIFactory4 object{&methods};
  methods.Release = [](IDXGIFactory4*) -> ULONG { return 1; };
  methods.EnumAdapterByLuid = [](IDXGIFactory4*, LUID luid, REFIID, void** found) {
    *found = adapter();
    return luid.LowPart == stand_in::kFirstLuid && luid.HighPart == 0 ? S_OK : DXGI_ERROR_NOT_FOUND;
  };
  *factory = &object;
  return S_OK;
}
}
