#include <windows.h>

#include <map>
#include <mutex>

#include "components/vmm_alloc/sim/backing.h"
#include "components/vmm_alloc/sim/violation.h"

namespace mmgp::sim {
namespace {

// MapViewOfFileEx cannot map into reserved addresses. So reservations are only noted in a table, and lie in a part of
// the address space that Windows fills from neither end.
constexpr Range kUnfrequented{Address{Bytes{1} << 44}, Address{Bytes{7} << 44}};

struct Promises {
  std::mutex mutex;
  std::map<Address, Address> ends;  // This maps each reservation's beginning to its end.
};

Promises& promises() {
  static auto* const all = new Promises;
  return *all;
}

void* host(Address address) { return reinterpret_cast<void*>(raw(address)); }
HANDLE section_of(const Backing::Store& store) { return reinterpret_cast<HANDLE>(store.file); }

bool protect(Range range, DWORD access) {
  DWORD before = 0;
  return VirtualProtect(host(range.begin), range.size(), access, &before) != 0;
}

}  // namespace

Backing::Backing(Bytes granule) : granule_(granule) {}

Backing::~Backing() = default;

std::optional<Address> Backing::reserve(Bytes size) const {
  const std::lock_guard lock(promises().mutex);
  Address begin = kUnfrequented.begin;
  for (const auto& [next, end] : promises().ends) {
    if (begin <= next && size <= next - begin) break;
    begin = Address{round_up(raw(end), granule_)};
  }
  if (size > kUnfrequented.end - begin) return std::nullopt;
  promises().ends[begin] = begin + size;
  return begin;
}

void Backing::unreserve(Range range) {
  const std::lock_guard lock(promises().mutex);
  promises().ends.erase(range.begin);
}

Backing::Store Backing::create(Bytes /*physical*/, Bytes size) const {
  HANDLE section = CreateFileMappingW(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE, static_cast<DWORD>(size >> 32),
                                      static_cast<DWORD>(size), nullptr);
  require(section != nullptr, "the host refused a page");
  return {FileHandle{reinterpret_cast<std::intptr_t>(section)}, 0, size};
}

void Backing::destroy(const Store& store) const { CloseHandle(section_of(store)); }

void Backing::map(Range range, const Store& store) {
  void* at = MapViewOfFileEx(section_of(store), FILE_MAP_WRITE, 0, 0, range.size(), host(range.begin));
  require(at != nullptr && protect(range, PAGE_NOACCESS), "the host refused a mapping");
}

void Backing::grant(Range range) { protect(range, PAGE_READWRITE); }

void Backing::unmap(Range range) {
  require(UnmapViewOfFile(host(range.begin)) != 0, "the host refused to drop a mapping");
}

Status Backing::export_page(const Store& /*store*/, FileHandle* /*file*/) const { return Status::kNotSupported; }

std::optional<Backing::Store> Backing::import_page(FileHandle /*file*/) const { return std::nullopt; }

}  // namespace mmgp::sim
