// c10's CPU allocator over the core, and the C ABI.
#include "components/ram_alloc/torch/ram_alloc.h"

#include <c10/core/CPUAllocator.h>

#include "components/base/torch/release.h"
#include "components/ram_alloc/core/allocator.h"

namespace {

using namespace mmgp;

constexpr unsigned kSmallRequestsBetweenChecks = 4096;
constexpr Bytes kOverread = 64;  // Under malloc, a kernel gets away with a last vector load that goes too far.
constexpr std::uint8_t kPriority = 100;

static_assert(MMGP_RAM_FALLBACK == static_cast<int>(ram::Cause::kFallback));

// These objects are never destroyed, because tensors are still freed while the process exits.
ram::System* the_system = nullptr;
ram::Allocator* core = nullptr;
c10::Allocator* previous = nullptr;

void delete_block(void* pointer) {
  c10::profiledCPUMemoryReporter().Delete(pointer);
  core->free(pointer);
}

// oneDNN frees every buffer through the current CPU allocator, whichever allocator made it.
void delete_any(void* pointer) { core->owns(pointer) ? delete_block(pointer) : previous->raw_deallocate(pointer); }

class CpuAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    if (!core->wants(size)) {
      static thread_local unsigned small_requests = 0;
      if (C10_UNLIKELY(++small_requests % kSmallRequestsBetweenChecks == 0)) core->check_pressure();
      return previous->allocate(size);
    }
    void* pointer = core->allocate(size);
    if (!pointer) return previous->allocate(size);
    c10::DataPtr block{pointer, pointer, &delete_block, c10::Device(c10::kCPU)};
    c10::profiledCPUMemoryReporter().New(pointer, size);
    return block;
  }

  c10::DeleterFnPtr raw_deleter() const override { return previous->raw_deleter() ? &delete_any : nullptr; }
  void copy_data(void* to, const void* from, std::size_t size) const override { default_copy_data(to, from, size); }
};

std::optional<Bytes> unless_negative(std::int64_t bytes) {
  return bytes < 0 ? std::nullopt : std::optional(static_cast<Bytes>(bytes));
}

void make_core() {
  if (core) return;
  auto system = ram::this_system();
  auto fresh = std::make_unique<ram::Allocator>(*system);
  core = fresh.get();
  if (!ram::watch_forks([] { core->before_fork(); }, [] { core->after_fork_in_parent(); },
                        [] { core->after_fork_in_child(); })) {
    core = nullptr;
    throw std::bad_alloc();
  }
  core = fresh.release();
  the_system = system.release();
}

}  // namespace

int32_t mmgp_ram_abi() { return MMGP_RAM_ABI; }

const char* mmgp_ram_version() { return MMGP_RAM_VERSION; }

int32_t mmgp_ram_torch() { return MMGP_TORCH_RELEASE; }

const char* mmgp_ram_install(uint64_t least, int64_t cap, int64_t pressure) {
  try {
    make_core();
    core->configure({least, unless_negative(cap), unless_negative(pressure), kOverread});
    if (!previous) {
      auto* allocator = new CpuAllocator;
      previous = c10::GetCPUAllocator();
      c10::SetCPUAllocator(allocator, kPriority);
      if (c10::GetCPUAllocator() != allocator) {
        previous = nullptr;
        delete allocator;
        return "another library has taken PyTorch's CPU allocator, with a higher priority";
      }
    }
    core->set_enabled(true);
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "the process is out of memory";
  }
}

void mmgp_ram_set_enabled(int32_t enabled) { core->set_enabled(enabled != 0); }

uint64_t mmgp_ram_release() { return core->release(); }

uint64_t mmgp_ram_release_for_pinning() { return core->release_for_pinning(); }

void mmgp_ram_reset_peak() { core->reset_peak(); }

void mmgp_ram_get_stats(mmgp_ram_stats* stats) {
  const ram::Counters now = core->counters();
  *stats = {core->enabled(), now.live, now.cached, now.peak,   now.released_bytes, now.reserved, now.cache_cap,
            now.allocations, now.hits, now.fresh,  now.remaps, now.trims,          now.releases, now.fallbacks};
}

void mmgp_ram_set_watcher(mmgp_ram_watcher watcher, void* context) { core->set_watcher(watcher, context); }

int32_t mmgp_ram_take_notice(mmgp_ram_notice* notice) {
  const auto oldest = core->take_notice();
  if (!oldest) return 0;
  const std::chrono::duration<double> age = the_system->now() - oldest->time;
  *notice = {oldest->bytes, oldest->count, age.count(), static_cast<mmgp_ram_cause>(oldest->cause)};
  return 1;
}
