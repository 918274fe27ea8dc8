#include "components/vmm_alloc/paging/pager.h"

#include <doctest/doctest.h>

#include <random>
#include <thread>

#include "components/vmm_alloc/paging/replay/replay.h"
#include "components/vmm_alloc/testing/rig.h"

namespace mmgp::paging {
namespace {

using testing::kMain;

constexpr Bytes kVram = 96 * MiB;
constexpr Bytes kUsualSize = 4 * MiB;

struct Process;

// A framework's storage, which is freed with its last reference.
struct Tensor {
  Process* process = nullptr;
  Address address{};
  Bytes size = 0;
  StreamRef home;
  StreamRef last_user;
  std::uint64_t id = 0;
  std::uint64_t contents = 0;
  bool is_tracked = false;
  std::atomic<int> references{1};
  std::atomic<bool> was_taken{false};  // Native code has taken its address unannounced.
};

Tensor& tensor_of(void* key) { return *static_cast<Tensor*>(key); }
void release(void* owner);

constexpr Framework kFramework{
    [](void* key) { return raw(tensor_of(key).address); },
    [](void* key, std::uint64_t) { return tensor_of(key).is_tracked = true, key; },
    [](void* owner, std::uint64_t address, std::int32_t) {
      if (tensor_of(owner).was_taken) return 0;
      tensor_of(owner).address = Address{address};
      return 1;
    },
    [](void* owner) {
      std::atomic<int>& references = tensor_of(owner).references;
      int seen = references;
      while (seen > 0 && !references.compare_exchange_weak(seen, seen + 1)) continue;
      return seen > 0 ? 1 : 0;
    },
    &release,
    [](void*) {},
    [] { return 1; },
};

// A pager on a GPU whose addresses hold real bytes. The destructor fails the test on any wrong byte, violation or leak.
struct Process {
  static sim::Options options(Bytes most_pinned) {
    sim::Options small = testing::gpu_of(kVram);
    small.backed = true;
    small.most_pinned = most_pinned;
    return small;
  }

  explicit Process(Bytes most_pinned = ~Bytes{0}) : rig(options(most_pinned)) {
    rig.allocator().set_spill(Spill::kShortfall);
    pager.connect(kFramework);
    pager.set_mode(Mode::kOn);
  }
  ~Process() {
    rig.gpu.inject({});
    rig.gpu.synchronize(0);
    CHECK(wrong_words.load() == 0);
    CHECK_FALSE(pager.tracks_any());
    pager.release_ram(false);
    rig.allocator().empty_cache();
    CHECK(pager.stats(0).paged_out.current == 0);
    CHECK(pager.stats(0).fixed == 0);
    CHECK(rig.gpu.used(0) == 0);
    CHECK(rig.gpu.used(sim::Memory::kRam) == 0);
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  std::atomic<std::uint64_t> last_number{0};
  std::atomic<int> wrong_words{0};
  std::mutex mutex;
  std::deque<Tensor> tensors;  // The dead stay here too, as a weak reference would keep them.
  testing::Rig rig;
  Pager pager{rig.allocator()};
};

void release(void* owner) {
  Tensor& tensor = tensor_of(owner);
  if (--tensor.references > 0) return;
  Process& process = *tensor.process;
  process.rig.allocator().free(tensor.is_tracked ? process.pager.bury(tensor.address) : tensor.address);
}

// One thread's operators. Each use of a tensor queues a kernel that checks its contents.
class Job {
 public:
  explicit Job(Process& process, unsigned seed = 1)
      : process_(process), random_(seed), streams_{kMain, process.rig.new_stream(), process.rig.new_stream()} {}
  ~Job() {
    for (Tensor* each : live) use(*each);
    while (!live.empty()) drop(0);
    process_.pager.retire(caller_);
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  Tensor& make(Bytes size = kUsualSize, StreamRef stream = kMain) {
    process_.pager.begin(caller_, {0, OperatorKind::kComputes});
    Address address{};
    try {
      address = process_.pager.allocate(caller_, size, stream, {}).address;
    } catch (const OutOfMemory&) {
      end(nullptr);
      throw;
    }
    std::unique_lock lock(process_.mutex);
    Tensor& tensor = process_.tensors.emplace_back();
    lock.unlock();
    tensor.process = &process_;
    tensor.address = address;
    tensor.size = size;
    tensor.home = tensor.last_user = stream;
    tensor.id = ++process_.last_number;
    launch(tensor, stream, true);
    announce(tensor, stream, Operand::kResult, Claim::kNone);
    end(nullptr);
    return *live.emplace_back(&tensor);
  }

  void use(Tensor& tensor, StreamRef stream = kMain, std::uint32_t flags = 0, Claim claim = Claim::kNone,
           const char* reason_at_end = nullptr) {
    process_.pager.begin(caller_, {1 + flags, OperatorKind::kComputes});
    announce(tensor, stream, flags, claim);
    launch(tensor, stream, (flags & Operand::kWrites) != 0);
    end(reason_at_end);
  }

  void drop(std::size_t index) {
    Tensor& tensor = *live[index];
    live.erase(live.begin() + static_cast<std::ptrdiff_t>(index));
    process_.rig.gpu.order(0, tensor.last_user.handle, 0, tensor.home.handle);
    release(&tensor);
  }

  // Keeps about so many bytes alive. Most uses go round the tensors, so that the pager has something to prefetch.
  void run(int steps, Bytes bytes) {
    for (int step = 0; step < steps; ++step) {
      const StreamRef stream = streams_[below(streams_.size())];
      if (live.size() * kUsualSize < bytes) {
        make(kUsualSize / 2 + below(kUsualSize / KiB) * KiB, stream);
      } else if (below(16) == 0) {
        drop(below(live.size()));
      } else {
        const std::size_t index = below(8) == 0 ? below(live.size()) : next_++ % live.size();
        const std::uint32_t flags = (below(3) == 0 ? Operand::kWrites : 0) | (below(8) == 0 ? Operand::kInPlace : 0);
        use(*live[index], stream, flags, below(32) == 0 ? Claim::kBrief : Claim::kNone);
      }
      if (below(4) == 0) process_.rig.gpu.advance(random_());
    }
  }

  std::vector<Tensor*> live;
  bool is_ending = false;

 private:
  std::size_t below(std::size_t bound) { return random_() % bound; }

  void announce(Tensor& tensor, StreamRef stream, std::uint32_t flags, Claim claim) {
    const Operand operand{&tensor, 0, flags};
    process_.pager.use(caller_, {stream, &operand, 1, claim, "the test has its address"});
  }

  void end(const char* reason) {
    is_ending = true;
    process_.pager.end(caller_, true, reason);
    is_ending = false;
  }

  void launch(Tensor& tensor, StreamRef stream, bool writes) {
    sim::Gpu& gpu = process_.rig.gpu;
    gpu.order(0, std::exchange(tensor.last_user, stream).handle, 0, stream.handle);
    const Range range = Range::of(tensor.address, tensor.size);
    const std::uint64_t before = tensor.contents;
    if (writes) tensor.contents = ++process_.last_number;
    gpu.launch(0, stream.handle, range, tensor.id, [=, after = tensor.contents, &wrong = process_.wrong_words] {
      const auto visit = [&](Address at) {
        std::uint64_t& word = *reinterpret_cast<std::uint64_t*>(raw(at));
        wrong += before != 0 && word != before ? 1 : 0;
        if (writes) word = after;
      };
      for (Address at = range.begin; at < range.end; at = at + 256 * KiB) visit(at);
      visit(range.end - sizeof(std::uint64_t));
    });
  }

  Process& process_;
  Caller caller_;
  std::mt19937_64 random_;
  const std::array<StreamRef, 3> streams_;
  std::size_t next_ = 0;
};

TEST_CASE("a random job of twice the VRAM keeps its contents") {
  for (const unsigned seed : {1U, 2U, 3U}) {
    CAPTURE(seed);
    Process process;
    if (seed == 3) process.pager.set_mode(Mode::kChecking);
    Job(process, seed).run(500, 2 * kVram);
    CHECK(process.pager.stats(0).paged_out.peak > kVram / 2);
    CHECK(process.pager.stats(0).moved.in > 2 * kVram);
    CHECK(process.pager.sites().empty());
  }
}

TEST_CASE("a failed copy or pin loses nothing, and paging goes on afterwards") {
  for (const std::string name : {"download", "upload", "register_ram"}) {
    CAPTURE(name);
    int calls = 0;
    Process process;
    Job job(process);
    process.rig.gpu.inject([&](const char* call) {
      if (call != name) return Status::kOk;
      return ++calls % 8 < 4 ? Status::kOperatingSystem : Status::kOk;
    });
    job.run(300, 2 * kVram);
    process.rig.gpu.inject({});
    CHECK(calls > 0);
    const Bus::Totals before = process.pager.stats(0).moved;
    job.run(200, 2 * kVram);
    CHECK(process.pager.stats(0).moved.in > before.in);
    CHECK(process.pager.stats(0).moved.out > before.out);
  }
}

TEST_CASE("when RAM is short too, a request fails and the job goes on") {
  Process process(kVram);
  Job job(process);
  CHECK_THROWS_AS(job.run(1000, 3 * kVram), OutOfMemory);
  CHECK(job.live.size() * kUsualSize > kVram * 3 / 2);
  for (Tensor* each : job.live) job.use(*each);
  while (job.live.size() * kUsualSize > kVram) job.drop(0);
  CHECK_NOTHROW(job.run(200, kVram * 5 / 4));
}

TEST_CASE("a fixed storage never moves") {
  Process process;
  Job job(process);
  Job other(process);
  Tensor& tensor = job.make();
  SUBCASE("claimed in VRAM") { job.use(tensor, kMain, 0, Claim::kForGood); }
  SUBCASE("claimed while it is paged out") {
    other.run(100, 2 * kVram);
    REQUIRE(process.rig.gpu.is_registered(tensor.address));
    job.use(tensor, kMain, 0, Claim::kForGood);
  }
  SUBCASE("used on a stream that may be destroyed") { job.use(tensor, process.rig.new_stream(0, false)); }
  SUBCASE("taken unannounced") { tensor.was_taken = true; }
  const Address address = tensor.address;
  CHECK(process.rig.gpu.is_device_address(address));
  other.run(200, 2 * kVram);
  job.use(tensor);
  CHECK(tensor.address == address);
  CHECK(process.pager.stats(0).fixed == tensor.size);
  CHECK(process.pager.stats(0).moved.in > 0);
}

TEST_CASE("threads evict each other's storages") {
  constexpr unsigned kThreads = 4;
  Process process;
  std::deque<Job> jobs;
  std::vector<std::thread> threads;
  threads.reserve(kThreads);
  for (unsigned seed = 0; seed < kThreads; ++seed) {
    threads.emplace_back([&job = jobs.emplace_back(process, seed)] { job.run(200, 2 * kVram / kThreads); });
  }
  for (std::thread& each : threads) each.join();
  CHECK(process.pager.stats(0).paged_out.peak > kVram / 2);
}

// Python may have an exception pending as an operator ends, and the listener runs Python.
TEST_CASE("the listener is not told as an operator ends, but later") {
  Process process;
  Job job(process);
  std::map<Notice, int> told;
  process.rig.allocator().set_listener([&](Notice notice, int, Bytes) {
    CHECK_FALSE(job.is_ending);
    ++told[notice];
  });
  job.use(job.make(), kMain, 0, Claim::kNone, "the operator keeps its address");
  CHECK(told[Notice::kFixed] == 0);
  job.run(200, 2 * kVram);
  CHECK(told[Notice::kFixed] == 1);
  CHECK(told[Notice::kPagedOut] > 0);
  process.rig.allocator().set_listener(nullptr);
}

TEST_CASE("a loop moves little more than it must, and waits less in its second run") {
  constexpr std::uint64_t kWeights = 96;
  constexpr Bytes kWeight = 64 * MiB;
  constexpr Bytes kRoom = 4 * GiB;
  constexpr double kBusRate = 25e9;
  const auto play = [&](int rounds, int runs) {
    std::vector<Record> records;
    for (int round = 0; round <= rounds; ++round) {
      for (std::uint64_t id = 0; id < kWeights; ++id) {
        // An operator takes 20 microseconds of the CPU, and 2 milliseconds of the GPU.
        records.push_back({'o', {round == 0 ? 0U : 1U, 0, 3, 20'000, 2'000'000, 0}});
        if (round == 0) records.push_back({'a', {id, kWeight}});
        records.push_back({'u', {id, 0, round == 0 ? Operand::kResult : 0}});
        records.push_back({'e', {}});
      }
    }
    return estimate(records.data(), records.size(), kRoom, kBusRate, runs);
  };
  const Estimate brief = play(4, 1);
  const Estimate longer = play(12, 1);
  const Bytes least = 8 * (kWeights * kWeight - kRoom);
  CHECK(longer.moved_in - brief.moved_in >= least);
  CHECK(longer.moved_in - brief.moved_in < least * 5 / 4);
  CHECK(longer.moved_out <= kWeights * kWeight);
  CHECK(longer.used_in_place == 0);
  CHECK(play(4, 2).seconds_waited < brief.seconds_waited);
}

}  // namespace
}  // namespace mmgp::paging
