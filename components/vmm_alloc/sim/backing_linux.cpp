#include <fcntl.h>
#include <linux/falloc.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <string>

#include "components/vmm_alloc/sim/backing.h"
#include "components/vmm_alloc/sim/violation.h"

namespace mmgp::sim {
namespace {

constexpr Bytes kBackingFileSize = Bytes{1} << 50;  // The file is sparse.
constexpr int kInaccessible = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
#ifdef __aarch64__
constexpr long kMemfdCreate = 279;  // glibc 2.17 knows neither the function nor its number.
#else
constexpr long kMemfdCreate = 319;
#endif

void* host(Address address) { return reinterpret_cast<void*>(raw(address)); }
int descriptor(FileHandle file) { return static_cast<int>(file); }

}  // namespace

Backing::Backing(Bytes granule) : granule_(granule), file_{syscall(kMemfdCreate, "simulated-vram", 0)} {
  require(file_ != kNoFile && ftruncate(descriptor(file_), kBackingFileSize) == 0, "the host has no memfd");
}

Backing::~Backing() { close(descriptor(file_)); }

std::optional<Address> Backing::reserve(Bytes size) const {
  void* start = mmap(nullptr, size + granule_, PROT_NONE, kInaccessible, -1, 0);
  if (start == MAP_FAILED) return std::nullopt;
  const Range got = Range::of(Address{reinterpret_cast<std::uint64_t>(start)}, size + granule_);
  const Address begin{round_up(raw(got.begin), granule_)};
  if (begin != got.begin) unreserve({got.begin, begin});
  unreserve({begin + size, got.end});
  return begin;
}

void Backing::unreserve(Range range) { munmap(host(range.begin), range.size()); }

Backing::Store Backing::create(Bytes physical, Bytes size) const { return {file_, physical, size}; }

void Backing::destroy(const Store& store) const {
  if (store.file != file_) {
    close(descriptor(store.file));
    return;
  }
  fallocate(descriptor(file_), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(store.offset),
            static_cast<off_t>(store.size));
}

void Backing::map(Range range, const Store& store) {
  void* at = mmap(host(range.begin), range.size(), PROT_NONE, MAP_SHARED | MAP_FIXED, descriptor(store.file),
                  static_cast<off_t>(store.offset));
  require(at != MAP_FAILED, "the host refused a mapping");
}

void Backing::grant(Range range) { mprotect(host(range.begin), range.size(), PROT_READ | PROT_WRITE); }

void Backing::unmap(Range range) {
  void* at = mmap(host(range.begin), range.size(), PROT_NONE, kInaccessible | MAP_FIXED, -1, 0);
  require(at != MAP_FAILED, "the host refused to drop a mapping");
}

// Exports a page by opening the backing file anew. The file position encodes the page's offset, plus its size in
// granules.
Status Backing::export_page(const Store& store, FileHandle* file) const {
  const int opened = open(("/proc/self/fd/" + std::to_string(descriptor(store.file))).c_str(), O_RDWR | O_CLOEXEC);
  if (opened < 0) return Status::kUnknown;
  lseek(opened, static_cast<off_t>(store.offset + store.size / granule_), SEEK_SET);
  *file = FileHandle{opened};
  return Status::kOk;
}

std::optional<Backing::Store> Backing::import_page(FileHandle file) const {
  const off_t found = lseek(descriptor(file), 0, SEEK_CUR);
  const int copy = found > 0 ? fcntl(descriptor(file), F_DUPFD_CLOEXEC, 0) : -1;
  if (copy < 0) return std::nullopt;
  const auto position = static_cast<Bytes>(found);
  return Store{FileHandle{copy}, round_down(position, granule_), position % granule_ * granule_};
}

}  // namespace mmgp::sim
