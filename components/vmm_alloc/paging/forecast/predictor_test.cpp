#include "components/vmm_alloc/paging/forecast/predictor.h"

#include <doctest/doctest.h>

namespace mmgp::paging {
namespace {

constexpr std::size_t kLayers = 64;
constexpr Tick kTicksInALayer = 8;
constexpr Tick kRound = 2 * kLayers * kTicksInALayer;
constexpr double kSecondsInAStep = 1e-3;
enum Op : std::uint32_t { kLoad, kForward, kBackward };

// A model whose layers each have a weight, and save an activation for the backward pass.
struct Model {
  Model() {
    for (Pattern& weight : weights) {
      create(weight, 32 * MiB);
      step(kLoad, {{&weight, 0, true}});
    }
  }

  void create(Pattern& storage, Bytes size) {
    storage = {};
    storage.serial = ++last_serial;
    storage.size = size;
    allocated += size;
  }

  void step(Op op, std::vector<Predictor::Operand> operands) {
    Bytes touched = 0;
    for (const Predictor::Operand& each : operands) touched += each.storage->size;
    predictor.note_step({op, kTicksInALayer - 1, kSecondsInAStep, touched, allocated, allocated, std::move(operands)});
  }

  void forward(Bytes activation, std::size_t layers = kLayers) {
    for (; depth < layers; ++depth) {
      create(saved[depth], activation);
      step(kForward, {{&weights[depth], 0, false}, {&saved[depth], 1, true}});
    }
  }

  void backward(std::size_t layers_left = 0) {
    while (depth > layers_left) {
      --depth;
      step(kBackward, {{&weights[depth], 0, false}, {&saved[depth], 1, false}});
      predictor.note_death(saved[depth]);
      allocated -= saved[depth].size;
    }
  }

  Predictor predictor;
  std::array<Pattern, kLayers> weights;
  std::array<Pattern, kLayers> saved;
  std::size_t depth = 0;
  std::uint64_t last_serial = 0;
  Bytes allocated = 0;
};

TEST_CASE_FIXTURE(Model, "a loop's next uses and its growth are foreseen") {
  std::array<Bytes, 5> sizes{};
  SUBCASE("with the same shapes in each round") { sizes.fill(8 * MiB); }
  SUBCASE("with shapes that vary") { sizes = {8 * MiB, 20 * MiB, 5 * MiB, 6 * MiB, 12 * MiB}; }
  for (std::size_t round = 0; round + 1 < sizes.size(); ++round) {
    forward(sizes[round]);
    backward();
  }
  const Tick start = predictor.now();
  constexpr std::size_t kDone = 48;
  forward(sizes.back(), kDone);

  for (std::size_t layer = 0; layer < kLayers; ++layer) {
    CAPTURE(layer);
    const Tick in_forward = start + (layer + 1) * kTicksInALayer;
    const Tick in_backward = start + kRound - layer * kTicksInALayer;
    CHECK(predictor.next_use(weights[layer]).due == (layer < kDone ? in_backward : in_forward));
    CHECK(predictor.next_use(weights[layer]).is_worth_a_fetch);
    if (layer >= kDone) continue;
    CHECK(predictor.next_use(saved[layer]).due == in_backward);
    CHECK(predictor.next_use(saved[layer]).is_worth_a_fetch);
  }

  Predictor::Outlook outlook;
  predictor.look_ahead(kLayers * kSecondsInAStep, outlook);
  CHECK(outlook.front().tick == predictor.now() + kTicksInALayer);
  CHECK(outlook.back().growth / static_cast<double>((kLayers - kDone) * sizes.back()) ==
        doctest::Approx(1).epsilon(0.1));
}

TEST_CASE_FIXTURE(Model, "the first forward pass is expected to use the weights in the order of their loading") {
  CHECK_FALSE(predictor.next_use(weights[9]).is_worth_a_fetch);
  forward(8 * MiB, 8);
  CHECK(predictor.next_use(weights[9]).is_worth_a_fetch);
  for (std::size_t layer = 8; layer < kLayers / 2; ++layer) {
    CHECK(predictor.next_use(weights[layer]).due < predictor.next_use(weights[layer + 1]).due);
  }
}

TEST_CASE_FIXTURE(Model, "the first backward pass is expected to use the activations in reverse") {
  forward(8 * MiB);
  backward(kLayers / 2);
  for (std::size_t layer = 1; layer < kLayers / 2; ++layer) {
    CHECK(predictor.next_use(saved[layer]).is_worth_a_fetch);
    CHECK(predictor.next_use(saved[layer]).due < predictor.next_use(saved[layer - 1]).due);
  }
}

}  // namespace
}  // namespace mmgp::paging
