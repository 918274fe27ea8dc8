#include "components/vmm_alloc/core/pool/lifetime_predictor.h"

#include <doctest/doctest.h>

namespace mmgp {
namespace {

constexpr Bytes kCapacity = 100 * MiB;
constexpr Bytes kLongLived = 30 * MiB;

// Leaves the predictor with the same recent history each time, since that is how it recognises a request.
void begin_step(LifetimePredictor& predictor) {
  for (const Bytes size : {2 * MiB, 3 * MiB}) predictor.note_free(predictor.note_allocation(size, size));
}

// One block lives while so many temporaries each pass the capacity by 10 MiB.
void run_step(LifetimePredictor& predictor, int temporaries) {
  const auto birth = predictor.note_allocation(kLongLived, 90 * MiB);
  for (int i = 0; i < temporaries; ++i) predictor.note_free(predictor.note_allocation(20 * MiB, 110 * MiB));
  predictor.note_free(birth);
  begin_step(predictor);
}

TEST_CASE("a block that lived through many shortages is predicted to do so again") {
  LifetimePredictor predictor;
  predictor.set_capacity(kCapacity);
  begin_step(predictor);
  CHECK(predictor.demand_ahead(kLongLived) == 0);
  run_step(predictor, 8);
  CHECK(predictor.demand_ahead(kLongLived) == 110 * MiB);
  CHECK(predictor.demand_ahead(20 * MiB) == 0);

  SUBCASE("until one of its kind has lived through too few") { run_step(predictor, 2); }
  SUBCASE("until the predictions are forgotten") { predictor.forget(); }
  CHECK(predictor.demand_ahead(kLongLived) == 0);
}

}  // namespace
}  // namespace mmgp
