// The C ABI's functions for code that captures graphs.
#include "components/vmm_alloc/api/boundary.h"

using namespace mmgp;
using namespace mmgp::api;

namespace {

std::atomic<std::uint64_t> last_warmup{0};
// This thread's warm-ups are suspended if their serial number is at most this.
thread_local std::uint64_t suspended_up_to = 0;

// DLPack's DLManagedTensor, for a run of bytes on a CUDA device.
struct ManagedBytes {
  std::uint64_t data;
  std::int32_t device_type = 2;
  std::int32_t device;
  std::int32_t dimensions = 1;
  std::uint8_t type_code = 1, bits = 8;
  std::uint16_t lanes = 1;
  const std::int64_t* shape = nullptr;
  const std::int64_t* strides = nullptr;
  std::uint64_t byte_offset = 0;
  void* context = nullptr;
  void (*deleter)(ManagedBytes*) = nullptr;
};
static_assert(sizeof(ManagedBytes) == 64);

struct GuardedInput {
  ManagedBytes managed;
  std::int64_t size;
  mmgp_allocator* allocator;
  Serial guard = 0;
};

void on_input_freed(ManagedBytes* managed) {
  const std::unique_ptr<GuardedInput> self(static_cast<GuardedInput*>(managed->context));
  if (self->allocator->winding_down()) return;
  with_core(self->allocator, [&](Allocator& core) { core.device(managed->device).on_input_freed(self->guard); });
}

bool overlap(std::vector<Range> first, const std::vector<Range>& second) {
  std::sort(first.begin(), first.end(), [](Range one, Range other) { return one.begin < other.begin; });
  return std::any_of(second.begin(), second.end(), [&](Range range) {
    const auto next =
        std::partition_point(first.begin(), first.end(), [&](Range each) { return each.end <= range.begin; });
    return next != first.end() && !range.empty() && !next->empty() && next->overlaps(range);
  });
}

template <class Action>
mmgp_result with_device(mmgp_allocator* allocator, int device, Action action) {
  return with_core(allocator, [&](Allocator& core) { action(core.device(device)); });
}

}  // namespace

mmgp_result mmgp_begin_warmup(mmgp_allocator* allocator, mmgp_pool pool, mmgp_stream stream, uint64_t* warmup) {
  return with_device(allocator, stream.device, [&](Device& device) {
    const Route::Warmup scope{* warmup = ++last_warmup, from_c(stream)};
    const auto takes = [scope, thread = std::this_thread::get_id()](StreamHandle handle) {
      return handle == scope.stream.handle && thread == std::this_thread::get_id() && scope.serial > suspended_up_to;
    };
    device.open_route({from_c(pool), takes, false, std::nullopt, scope});
  });
}

mmgp_result mmgp_end_warmup(mmgp_allocator* allocator, int32_t device, uint64_t warmup) {
  return with_device(allocator, device,
                     [&](Device& each) { each.with_pools([&](Pools& all) { all.close_warmup(warmup); }); });
}

mmgp_result mmgp_suspend_warmups(mmgp_allocator* allocator, uint64_t* before) {
  return with_core(allocator, [&](Allocator&) { *before = std::exchange(suspended_up_to, last_warmup.load()); });
}

mmgp_result mmgp_resume_warmups(mmgp_allocator* allocator, uint64_t before) {
  return with_core(allocator, [&](Allocator&) { suspended_up_to = before; });
}

mmgp_result mmgp_count_blocks(mmgp_allocator* allocator, int32_t device, mmgp_pool pool, uint64_t* count) {
  return with_core(allocator, [&](Allocator& core) {
    Device* used = core.device_if_used(device);
    *count = used ? used->call(&Reports::count_blocks, from_c(pool)) : 0;
  });
}

mmgp_result mmgp_has_other_streams(mmgp_allocator* allocator, int32_t device, uint64_t address, int32_t* answer) {
  return with_device(allocator, device,
                     [&](Device& each) { *answer = each.call(&Lending::has_other_streams, Address{address}) ? 1 : 0; });
}

mmgp_result mmgp_wait_for_other_streams(mmgp_allocator* allocator, uint64_t address, mmgp_stream stream) {
  return with_device(allocator, stream.device, [&](Device& device) {
    device.call(&Lending::wait_for_other_streams, Address{address}, from_c(stream));
  });
}

mmgp_result mmgp_compare_memory(mmgp_allocator* allocator, int32_t device, uint64_t first, uint64_t first_size,
                                uint64_t second, uint64_t second_size, mmgp_likeness* likeness) {
  return with_device(allocator, device, [&](Device& each) {
    const std::vector<Range> one = each.call(&Lending::backing, Range::of(Address{first}, first_size));
    const std::vector<Range> other = each.call(&Lending::backing, Range::of(Address{second}, second_size));
    *likeness = !overlap(one, other) ? MMGP_APART : one == other ? MMGP_SAME : MMGP_OVERLAPPING;
  });
}

mmgp_result mmgp_watch(mmgp_allocator* allocator, uint64_t address, uint64_t size, mmgp_stream stream, uint64_t* watch,
                       void** dlpack) {
  return with_device(allocator, stream.device, [&](Device& device) {
    auto self = std::make_unique<GuardedInput>();
    self->managed.data = address;
    self->managed.device = stream.device;
    self->managed.shape = &self->size;
    self->managed.context = self.get();
    self->managed.deleter = on_input_freed;
    self->size = static_cast<std::int64_t>(size);
    self->allocator = allocator;
    *watch = self->guard =
        device.call(&Lending::guard_input, Range::of(Address{address}, size), from_c(stream)).value_or(0);
    *dlpack = *watch == 0 ? nullptr : &self.release()->managed;
  });
}

mmgp_result mmgp_end_watch(mmgp_allocator* allocator, int32_t device, uint64_t watch, int32_t* lent) {
  return with_device(allocator, device, [&](Device& each) { *lent = each.call(&Lending::end_guard, watch) ? 1 : 0; });
}

mmgp_result mmgp_open_plan(mmgp_allocator* allocator, int32_t device, mmgp_pool pool, uint64_t* plan) {
  return with_device(allocator, device, [&](Device& each) { *plan = each.call(&OutputPlans::open, from_c(pool)); });
}

mmgp_result mmgp_pause_plan(mmgp_allocator* allocator, int32_t device, uint64_t plan) {
  return with_device(allocator, device, [&](Device& each) { each.call(&OutputPlans::pause, plan); });
}

mmgp_result mmgp_bind_output(mmgp_allocator* allocator, int32_t device, uint64_t plan, uint64_t address) {
  return with_device(allocator, device, [&](Device& each) { each.call(&OutputPlans::bind, plan, Address{address}); });
}

mmgp_result mmgp_follow_plan(mmgp_allocator* allocator, int32_t device, uint64_t plan) {
  return with_device(allocator, device, [&](Device& each) { each.call(&OutputPlans::follow, plan); });
}

mmgp_result mmgp_finish_plan(mmgp_allocator* allocator, int32_t device, uint64_t plan, int32_t* same_order) {
  return with_device(allocator, device,
                     [&](Device& each) { *same_order = each.call(&OutputPlans::finish, plan) ? 1 : 0; });
}

mmgp_result mmgp_close_plan(mmgp_allocator* allocator, int32_t device, uint64_t plan) {
  if (allocator && allocator->winding_down()) return MMGP_OK;
  return with_device(allocator, device, [&](Device& each) { each.close_plan(plan); });
}
