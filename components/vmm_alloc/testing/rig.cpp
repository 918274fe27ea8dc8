#include "components/vmm_alloc/testing/rig.h"

#include <doctest/doctest.h>

#include <utility>

namespace mmgp::testing {
namespace {

// Visits the first and last word of `range` and one in each MiB between, which reaches every page.
template <class Visit>
void for_each_sample(Range range, Visit visit) {
  const auto word = [](Address address) { return reinterpret_cast<std::uint64_t*>(raw(address)); };
  for (Address at = range.begin; at < range.end; at = at + MiB) visit(*word(at));
  visit(*word(range.end - sizeof(std::uint64_t)));
}

}  // namespace

sim::Options gpu_of(Bytes vram) {
  sim::Options options;
  options.vram = vram;
  return options;
}

Rig::Rig(const sim::Options& options) : gpu(options), options_(options) {}

Rig::~Rig() {
  gpu.inject({});
  CHECK_NOTHROW(allocator_->validate());
  for (int device = 0; device < options_.devices; ++device) gpu.synchronize(device);
  allocator_.reset();
  gpu.check_no_leak();
  const std::vector<std::string> violations = gpu.violations();
  CHECK(std::string(violations.empty() ? "none" : violations.front()) == "none");
  CHECK(wrong_words_.load() == 0);
}

StreamRef Rig::new_stream(int device, bool permanent) { return {device, gpu.create_stream(device), permanent}; }

Tensor Rig::make(Bytes size, StreamRef stream, AllocOptions options) {
  const AllocResult receipt = allocator_->allocate(size, stream, options);
  if (receipt.size < size || raw(receipt.address) % kAlignment != 0) FAIL_CHECK("a block is short or misaligned");
  make_late_waits(stream);
  return write_on(stream, receipt, stream);
}

Tensor Rig::make_for(StreamRef writer, Bytes size, StreamRef stream) {
  make_late_waits(stream);
  gpu.order(stream.device, stream.handle, writer.device, writer.handle);
  const Tensor tensor = write_on(writer, allocator_->allocate(size, stream), stream);
  gpu.order(writer.device, writer.handle, stream.device, stream.handle);
  return tensor;
}

Tensor Rig::write_on(StreamRef writer, const AllocResult& receipt, StreamRef stream) {
  const Tensor tensor{Range::of(receipt.address, receipt.size), stream, ++last_id_};
  gpu.claim(stream.device, tensor.range);
  gpu.launch(writer.device, writer.handle, tensor.range, tensor.id, [this, tensor] {
    if (options_.backed) for_each_sample(tensor.range, [&](std::uint64_t& word) { word = tensor.id; });
  });
  return tensor;
}

void Rig::share(const Tensor& tensor, StreamRef other) {
  allocator_->record_stream(tensor.range.begin, other);
  gpu.order(tensor.stream.device, tensor.stream.handle, other.device, other.handle);
  read_on(tensor, other);
}

void Rig::drop(const Tensor& tensor) {
  read(tensor);
  gpu.unclaim(tensor.stream.device, tensor.range);
  allocator_->free(tensor.range.begin);
}

void Rig::drop_and_wait_later(const Tensor& tensor, StreamRef reader) {
  gpu.order(tensor.stream.device, tensor.stream.handle, reader.device, reader.handle);
  read_on(tensor, reader);
  {
    const std::lock_guard lock(late_waits_mutex_);
    late_waits_[{tensor.stream.device, tensor.stream.handle}].push_back(reader);
  }
  drop(tensor);
}

void Rig::make_late_waits(StreamRef stream) {
  const std::lock_guard lock(late_waits_mutex_);
  for (const StreamRef reader : std::exchange(late_waits_[{stream.device, stream.handle}], {})) {
    gpu.order(reader.device, reader.handle, stream.device, stream.handle);
  }
}

void Rig::read_on(const Tensor& tensor, StreamRef stream) {
  gpu.launch(stream.device, stream.handle, tensor.range, tensor.id, [this, tensor] {
    if (options_.backed) for_each_sample(tensor.range, [&](std::uint64_t word) { wrong_words_ += word != tensor.id; });
  });
}

}  // namespace mmgp::testing
