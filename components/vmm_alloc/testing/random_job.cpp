#include "components/vmm_alloc/testing/random_job.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp::testing {

RandomJob::RandomJob(Rig& rig, int devices, Bytes largest, std::uint64_t seed)
    : rig_(rig), devices_(devices), largest_(largest), random_(seed) {
  for (int device = 0; device < devices; ++device) {
    streams_.push_back({device, kDefaultStream, true});
    streams_.push_back(rig.new_stream(device));
    readers_.insert(readers_.end(), {streams_.back(), rig.new_stream(device)});
  }
  streams_.push_back(rig.new_stream(0, false));
}

void RandomJob::step() {
  const std::uint64_t choice = below(200);
  const StreamRef stream = streams_[below(streams_.size())];
  if (choice < 85 || tensors_.empty()) {
    allocate();
  } else if (choice < 135) {
    drop(below(tensors_.size()));
  } else if (choice < 155) {
    const StreamRef reader = readers_[below(readers_.size())];
    rig_.drop_and_wait_later(take(below(tensors_.size())), reader);
  } else if (choice < 170) {
    rig_.share(tensors_[below(tensors_.size())], stream);
  } else if (choice < 188) {
    rig_.gpu.advance(random_());
  } else if (choice < 194) {
    rig_.gpu.finish_stream(stream.device, stream.handle);
  } else if (choice < 196) {
    replace_foreign_stream();
  } else if (choice < 197) {
    rig_.allocator().empty_cache();
  } else if (choice < 198) {
    rig_.allocator().set_limit(below(2) * 4 * largest_, 1);
  } else {
    rig_.allocator().device(stream.device).call(&Reports::largest_block, stream);
  }
}

void RandomJob::drop_all() {
  while (!tensors_.empty()) drop(tensors_.size() - 1);
}

Bytes RandomJob::pick_size() {
  switch (below(6)) {
    case 0: return 1 + below(4 * KiB);
    case 1: return 1 + below(kLargestSmallBlock);
    case 2: return (1 + below(4)) * 2 * MiB;
    case 3: return 2 * MiB + (growing_ += 8 * KiB) % (largest_ / 4);
    default: return 1 + below(largest_);
  }
}

void RandomJob::allocate() {
  try {
    const Bytes size = pick_size();
    const StreamRef stream = streams_[below(streams_.size())];
    const bool is_for_another = stream.handle != kDefaultStream && below(4) == 0;
    tensors_.push_back(is_for_another ? rig_.make_for(readers_[below(readers_.size())], size, stream)
                                      : rig_.make(size, stream));
    ++allocations;
  } catch (const OutOfMemory&) {
    ++shortages;
    if (!tensors_.empty()) drop(below(tensors_.size()));
  }
}

Tensor RandomJob::take(std::size_t index) {
  std::swap(tensors_[index], tensors_.back());
  const Tensor tensor = tensors_.back();
  tensors_.pop_back();
  return tensor;
}

// The stream goes with its work still queued, and the simulated driver gives its handle to the next one.
void RandomJob::replace_foreign_stream() {
  StreamRef& foreign = streams_.back();
  for (std::size_t i = tensors_.size(); i-- > 0;) {
    if (tensors_[i].stream.handle == foreign.handle) drop(i);
  }
  rig_.gpu.destroy_stream(foreign.device, foreign.handle);
  foreign = rig_.new_stream(static_cast<int>(below(static_cast<std::uint64_t>(devices_))), false);
}

}  // namespace mmgp::testing
