#include "components/vmm_alloc/testing/loads.h"

#include <cmath>
#include <random>
#include <sstream>

#include "components/vmm_alloc/sim/gpu.h"
#include "components/vmm_alloc/sim/prices.h"

namespace mmgp::testing {
namespace {

constexpr Bytes kCard = 80 * GiB;
constexpr double kMostLive = 6 * GiB;
constexpr std::size_t kRequests = 6000;

// The standard's distributions differ from library to library.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : bits_(seed) {}

  double share() { return static_cast<double>(bits_() >> 11) / 0x1p53; }
  std::size_t below(std::size_t count) { return bits_() % count; }
  double between(double least, double most) { return least * std::pow(most / least, share()); }
  template <class Value>
  Value among(std::initializer_list<Value> values) {
    return values.begin()[below(values.size())];
  }

 private:
  std::mt19937_64 bits_;
};

// Gives each request to both allocators.
class Player {
 public:
  struct Block {
    Address address{};
    Bytes size = 0;
    CachingModel::Owner owner = nullptr;
  };

  explicit Player(const Load& load) : load_(load), owners_(load.streams * (load.pools + 1)) {
    while (streams_.size() < load.streams) streams_.push_back({0, gpu_.create_stream(0), true});
  }

  Block make(double bytes, std::size_t slot) {
    const Bytes size = round_up(static_cast<Bytes>(bytes) + 1, kAlignment);
    const std::size_t stream = slot / 2 % load_.streams;
    const std::size_t pool = load_.pools > 0 && slot % 2 == 1 ? 1 + slot / 2 % load_.pools : 0;
    Device& device = allocator_.device(0);
    if (pool > 0) device.open_route({PoolId::named(0, pool), [](StreamHandle) { return true; }, false});
    const Block block{allocator_.allocate(size, streams_[stream]).address, size,
                      &owners_[pool * load_.streams + stream]};
    if (pool > 0) device.with_pools([&](Pools& pools) { pools.close(PoolId::named(0, pool)); });
    if (const Bytes segment = plain_.allocate(block.owner, block.address, size); segment > 0) pay_for(segment);
    if (plain_.held() > kCard) empty_plain();
    outcome_.plain.peak = std::max(outcome_.plain.peak, plain_.held());
    outcome_.live_peak = std::max(outcome_.live_peak, live_ += size);
    outcome_.job_seconds += 2e-6 + static_cast<double>(size) / 5e11;
    return block;
  }

  void drop(const Block& block) {
    if (block.size == 0) return;
    allocator_.free(block.address);
    plain_.free(block.owner, block.address, block.size);
    live_ -= block.size;
  }

  void empty_cache() {
    allocator_.empty_cache();
    empty_plain();
  }

  double live() const { return static_cast<double>(live_); }

  Outcome finish() {
    if (load_.pools == 0) empty_cache();  // A pool that has a user keeps its memory under any allocator.
    allocator_.validate();
    const Counters counters = allocator_.device(0).call(&Reports::counters);
    outcome_.ours = {counters.reserved_bytes.all.peak, gpu_.used(0), gpu_.usage().microseconds / 1e6};
    outcome_.plain.at_end = plain_.held();
    return outcome_;
  }

 private:
  static sim::Options roomy() {
    sim::Options options;
    options.vram = kCard;
    return options;
  }
  void empty_plain() {
    const Bytes before = plain_.held();
    const auto segments = static_cast<double>(plain_.empty_cache());
    outcome_.plain.driver_seconds +=
        (segments * sim::price::kUnmap + sim::price::release(before - plain_.held())) / 1e6;
  }
  void pay_for(Bytes segment) {
    outcome_.plain.driver_seconds += (sim::price::create(segment) + sim::price::map(segment)) / 1e6;
  }

  const Load& load_;
  sim::Gpu gpu_{roomy()};
  Allocator allocator_{gpu_, Policy{}};
  CachingModel plain_;
  std::vector<StreamRef> streams_;
  std::vector<char> owners_;
  Bytes live_ = 0;
  Outcome outcome_;
};

}  // namespace

Load Load::of_seed(std::uint64_t seed) {
  Dice dice(seed);
  Load load;
  load.seed = seed;
  load.least = dice.between(64 * KiB, 256 * MiB);
  load.spread = std::min(dice.among({1.0, 1.3, 4.0, 30.0, 1000.0}), GiB / load.least);
  load.repeats = dice.below(2) == 0;
  load.order = dice.among({Order::kInTurn, Order::kRandom, Order::kAllAtOnce});
  load.survivors = dice.among({0.0, 0.0, 0.01, 0.1});
  load.temporary = dice.among({0.0, 0.0, 0.05, 0.5});
  const double mean = load.least * (load.spread > 1 ? (load.spread - 1) / std::log(load.spread) : 1);
  load.width = static_cast<std::size_t>(dice.between(4, std::clamp(kMostLive / mean, 5.0, 1000.0)));
  load.steps = std::min<std::size_t>(kRequests / load.width, 200);
  load.growth = dice.among({0.0, 0.0, 1.0, 3.0}) / static_cast<double>(load.steps);
  load.streams = dice.among<std::size_t>({1, 1, 2, 6});
  load.pools = dice.among<std::size_t>({0, 0, 0, 1, 12});
  if (load.pools == 0) load.steps_between_emptyings = dice.among<std::size_t>({0, 0, 1, 10});
  return load;
}

std::string Load::describe() const {
  std::ostringstream text;
  text.precision(3);
  text << "seed " << seed << ": " << steps << " steps of " << width << " x " << least / MiB << " MiB, spread " << spread
       << (repeats ? ", repeats" : "") << ", growth " << growth << ", order " << static_cast<int>(order)
       << ", survivors " << survivors << ", temporary " << temporary << ", streams " << streams << ", pools " << pools
       << ", emptying " << steps_between_emptyings;
  return text.str();
}

Outcome play(const Load& load) {
  Dice dice(~load.seed);
  Player player(load);
  const auto draw = [&] { return dice.between(load.least, load.least * load.spread); };
  std::vector<double> sizes(load.width);
  std::generate(sizes.begin(), sizes.end(), draw);
  std::vector<Player::Block> slots(load.width);
  const auto drop_all = [&] {
    for (Player::Block& block : slots) player.drop(std::exchange(block, {}));
  };
  double scale = 1;
  for (std::size_t step = 1; step <= load.steps; ++step) {
    for (std::size_t turn = 0; turn < load.width; ++turn) {
      const std::size_t slot = load.order == Load::Order::kRandom ? dice.below(load.width) : turn;
      const double size = scale * (load.repeats ? sizes[slot] : draw());
      player.drop(std::exchange(slots[slot], player.make(size, slot)));
      if (dice.share() < load.survivors) player.make(size / dice.between(4, 64), slot);
    }
    if (load.temporary > 0)
      player.drop(player.make(load.temporary * player.live() * (load.repeats ? 1 : dice.share()), 0));
    if (load.order == Load::Order::kAllAtOnce) drop_all();
    if (load.steps_between_emptyings > 0 && step % load.steps_between_emptyings == 0) player.empty_cache();
    scale += load.growth * dice.share();
  }
  drop_all();
  return player.finish();
}

}  // namespace mmgp::testing
