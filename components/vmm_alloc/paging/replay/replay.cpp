#include "components/vmm_alloc/paging/replay/replay.h"

#include "components/vmm_alloc/paging/pager.h"
#include "components/vmm_alloc/sim/gpu.h"

namespace mmgp::paging {
namespace {

constexpr StreamRef kStream{0, kDefaultStream, true};
constexpr Address kFirstTwin{Bytes{1} << 62};
constexpr Bytes kSimulatedRam = 16384 * GiB;
constexpr double kPagerSecondsInAStep = 6e-6;
// An operator that takes longer than its bytes do at this rate is taken to read them several times.
constexpr double kVramRate = 2e12;
constexpr double kMostReads = 100;

struct Tensor {
  Address address{};
  Bytes size = 0;
  Bytes spilled = 0;
  bool is_tracked = false;

  Bytes in_ram() const { return address >= kFirstTwin ? size : spilled; }
};

constexpr Framework kTensors{
    [](void* key) { return raw(static_cast<Tensor*>(key)->address); },
    [](void* key, std::uint64_t) { return static_cast<Tensor*>(key)->is_tracked = true, key; },
    [](void* owner, std::uint64_t address, std::int32_t) {
      Tensor& tensor = *static_cast<Tensor*>(owner);
      if (std::exchange(tensor.address, Address{address}) != Address{address}) tensor.spilled = 0;
      return 1;
    },
    [](void*) { return 1; },
    [](void*) {},
    [](void*) {},
    [] { return 1; },
};

sim::Options gpu_with(Bytes vram, double bus_rate) {
  sim::Options options;
  options.vram = vram;
  options.ram = kSimulatedRam;
  options.bus_rate = bus_rate;
  return options;
}

double in_seconds(std::uint64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e9; }

class Player {
 public:
  Player(Bytes vram, double bus_rate) : bus_rate_(bus_rate), gpu_(gpu_with(vram, bus_rate)) {
    allocator_.set_spill(Spill::kShortfall);
    pager_.connect(kTensors);
    pager_.set_mode(Mode::kOn);
  }

  Estimate run(const Record* records, std::size_t count) {
    const double start = gpu_.clocks().now();
    const double driver_before = gpu_.usage().microseconds;
    const Bus::Totals before = pager_.stats(0).moved;
    with_room_ = {};
    in_place_ = 0;
    for (const Record* each = records; each != records + count; ++each) play(*each);
    end_operator();
    gpu_.clocks().finish(kStream.handle);
    const Pager::Stats stats = pager_.stats(0);
    const Estimate result{gpu_.clocks().now() - start,
                          std::max(with_room_.cpu, with_room_.gpu),
                          stats.moved.waited - before.waited,
                          (gpu_.usage().microseconds - driver_before) / 1e6,
                          stats.moved.out - before.out,
                          stats.moved.in - before.in,
                          in_place_,
                          stats.paged_out.peak,
                          counters().spill_reserved.peak};
    while (!tensors_.empty()) free(tensors_.begin()->first);
    return result;
  }

 private:
  void play(const Record& record) {
    const std::uint64_t* numbers = record.numbers;
    if (record.kind != 'u') announce(Claim::kNone);
    if (record.kind == 'a') allocate(numbers[0], numbers[1]);
    if (record.kind == 'f') free(numbers[0]);
    if (record.kind == 'o') begin_operator(record);
    if (record.kind == 'e') end_operator();
    if ((record.kind == 'u' || record.kind == 'x') && caller_.is_in_operator && tensors_.count(numbers[0]) > 0) {
      const auto flags = static_cast<std::uint32_t>(numbers[2]);
      named_.push_back({&tensors_[numbers[0]], static_cast<std::uint32_t>(numbers[1]),
                        flags | ((flags & Operand::kResult) != 0 ? Operand::kWrites : 0)});
      if (record.kind == 'x') announce(Claim::kForGood);
    }
  }

  void allocate(std::uint64_t id, Bytes size) {
    const Bytes spilled_before = spilled_in_place_;
    const AllocResult result = pager_.allocate(caller_, size, kStream, {});
    if (result.spilled) count_spilled();
    tensors_[id] = {result.address, size,
                    result.spilled ? std::min(size, excess(spilled_in_place_, spilled_before)) : 0};
  }

  void free(std::uint64_t id) {
    const auto found = tensors_.find(id);
    if (found == tensors_.end()) return;
    Tensor& tensor = found->second;
    allocator_.free(tensor.is_tracked ? pager_.bury(tensor.address) : tensor.address);
    used_.erase(std::remove_if(used_.begin(), used_.end(), [&](const Operand& each) { return each.key == &tensor; }),
                used_.end());
    tensors_.erase(found);
    if (spilled_in_place_ > 0) count_spilled();
  }

  void begin_operator(const Record& record) {
    end_operator();
    const auto [key, kind, skipped, on_cpu, on_gpu, follows_a_wait] = record.numbers;
    if (follows_a_wait != 0) {
      gpu_.clocks().finish(kStream.handle);
      with_room_.cpu = std::max(with_room_.cpu, with_room_.gpu);
    }
    gpu_.clocks().spend(in_seconds(on_cpu) + kPagerSecondsInAStep);
    seconds_ = in_seconds(on_gpu);
    with_room_.cpu += in_seconds(on_cpu);
    with_room_.gpu = std::max(with_room_.cpu, with_room_.gpu) + seconds_;
    caller_.skipped = std::min<Tick>(skipped, std::numeric_limits<std::uint32_t>::max());
    pager_.begin(caller_, {static_cast<std::uint32_t>(key), static_cast<OperatorKind>(kind)});
  }

  void announce(Claim claim) {
    if (named_.empty()) return;
    pager_.use(caller_, {kStream, named_.data(), named_.size(), claim, "the recording says so"});
    for (const Operand& each : named_) {
      const auto same =
          std::find_if(used_.begin(), used_.end(), [&](const Operand& one) { return one.key == each.key; });
      (same == used_.end() ? used_.emplace_back(each) : *same).flags |= each.flags & Operand::kWrites;
    }
    named_.clear();
  }

  void end_operator() {
    announce(Claim::kNone);
    if (!caller_.is_in_operator) return;
    Bytes touched = 1;
    Bytes read = 0;
    Bytes written = 0;
    for (const Operand& each : std::exchange(used_, {})) {
      const Tensor& tensor = *static_cast<Tensor*>(each.key);
      if ((each.flags & Operand::kInPlace) != 0) continue;
      touched += tensor.size;
      read += (each.flags & Operand::kResult) == 0 ? tensor.in_ram() : 0;
      written += (each.flags & Operand::kWrites) != 0 ? tensor.in_ram() : 0;
    }
    const double reads = caller_.op.kind == OperatorKind::kComputes
                             ? std::clamp(seconds_ * kVramRate / static_cast<double>(touched), 1.0, kMostReads)
                             : 1;
    in_place_ += std::max(read, written);
    const double on_bus = std::max(reads * static_cast<double>(read), static_cast<double>(written)) / bus_rate_;
    gpu_.clocks().run(kStream.handle, seconds_ + on_bus);
    pager_.end(caller_, true, nullptr);
  }

  Counters counters() { return allocator_.device(0).call(&Reports::counters); }
  void count_spilled() { spilled_in_place_ = excess(counters().spilled.current, pager_.stats(0).paged_out.current); }

  const double bus_rate_;
  sim::Gpu gpu_;
  Allocator allocator_{gpu_, Policy{}};
  Address next_chunk_ = kFirstTwin;
  Pager pager_{allocator_, [this](Bytes size) {
                 const Address start = std::exchange(next_chunk_, next_chunk_ + size);
                 return TwinHeap::Chunk{start, start, size, nullptr};
               }};
  Caller caller_;
  std::map<std::uint64_t, Tensor> tensors_;
  std::vector<Operand> named_;  // The pager has not been told of these yet.
  std::vector<Operand> used_;
  double seconds_ = 0;
  struct Times {
    double cpu = 0;
    double gpu = 0;
  } with_room_;
  Bytes in_place_ = 0;
  Bytes spilled_in_place_ = 0;
};

}  // namespace

Estimate estimate(const Record* records, std::size_t count, Bytes vram, double bus_rate, int runs) {
  if (!(bus_rate > 0) || runs < 1)
    throw std::invalid_argument("the bus's rate and the number of runs must be positive");
  Player player(vram, bus_rate);
  Estimate last;
  for (int run = 0; run < runs; ++run) last = player.run(records, count);
  return last;
}

}  // namespace mmgp::paging
