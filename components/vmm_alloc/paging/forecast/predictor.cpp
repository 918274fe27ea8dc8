#include "components/vmm_alloc/paging/forecast/predictor.h"

#include <cmath>

namespace mmgp::paging {
namespace {

constexpr Tick kYoungestAnchor = 32;
constexpr Tick kLeastPatience = 32;
constexpr Tick kLongRest = 256;
constexpr Tick kIdleForGood = 8192;
constexpr double kWeightOfOlderSteps = 0.97;
constexpr double kLeastChangeOfShapes = 0.02;
constexpr double kMostScaling = 16;
constexpr History::Index kStepsExtrapolated = 256;
constexpr std::size_t kSingleSteps = 16;
constexpr std::size_t kMostMoments = 512;
constexpr double kMostGrowthInABlock = 256 * MiB;

}  // namespace

void Predictor::note_step(const Step& step) {
  now_ += step.skipped + 1;
  const double clock = history_.end() == 0 ? 0 : history_[history_.end() - 1].clock;
  History::Step added{now_,      step.op,  std::log2(static_cast<float>(step.touched + 1)), clock + step.seconds,
                      step.peak, step.rest};
  const Pattern* anchor = nullptr;
  for (const Operand& each : step.operands) {
    if (each.storage->born == 0) each.storage->born = each.storage->last_use = now_;
    if (!each.storage->uses.empty() && (!anchor || each.storage->born < anchor->born)) anchor = each.storage;
  }
  const bool was_in_a_loop = loop_.is_in_a_loop();
  const bool is_repeat = loop_.follow(added, anchor) && loop_.is_in_a_loop();
  turns_ += was_in_a_loop != loop_.is_in_a_loop() ? 1 : 0;
  if (is_repeat) compare_with_last_round(step);
  added.steady = steady_;

  for (const Operand& each : step.operands) history_.note_gap(*each.storage, now_, false);
  history_.add_step(added);
  for (std::size_t position = 0; position < step.operands.size(); ++position) {
    note_use(step.operands[position], position, added, is_repeat && loop_.cursor() >= history_.begin());
  }
}

void Predictor::note_use(const Operand& operand, std::size_t position, const History::Step& step, bool is_repeat) {
  Pattern& storage = *operand.storage;
  const History::Entry* then = is_repeat ? history_.entry_in_slot(loop_.cursor(), operand.slot, position) : nullptr;
  const bool was_foreseen = then && (then->serial == storage.serial || storage.expected != 0);
  if (!was_foreseen) sweep_.note_surprise(storage.last_use, now_);
  storage.expected = then && then->gap != 0 ? now_ + then->gap : 0;
  storage.expects_death = then && then->is_last != 0;
  storage.replaced_in = then && then->serial != storage.serial ? loop_.period() : 0;
  if (storage.born == now_ && then && then->life != 0) {
    storage.retires_at = now_ + then->working_life;
    storage.dies_at = now_ + then->life;
  }
  storage.is_rewritten = storage.is_rewritten || (operand.writes && now_ - storage.born >= kYoungestAnchor);
  storage.last_gap = now_ - storage.last_use;
  storage.last_use = now_;
  history_.add_entry(storage, operand.slot);

  if (now_ - storage.born < kYoungestAnchor) return;
  auto& uses = storage.uses;
  if (uses.size() == uses.capacity()) {
    const auto is_forgotten = [&](const auto& use) { return use.tick < history_[history_.begin()].tick; };
    uses.erase(uses.begin(), std::partition_point(uses.begin(), uses.end(), is_forgotten));
  }
  uses.push_back({now_, step.op, step.magnitude});
}

void Predictor::compare_with_last_round(const Step& step) {
  const History::Index cursor = loop_.cursor();
  const bool shapes_differ = std::abs(born_.ratio() - 1) > kLeastChangeOfShapes;
  Pair born;
  for (std::size_t position = 0; position < step.operands.size(); ++position) {
    Pattern& storage = *step.operands[position].storage;
    const History::Entry* then =
        storage.born == now_ ? history_.entry_in_slot(cursor, step.operands[position].slot, position) : nullptr;
    if (!then) continue;
    storage.is_steady = then->size == storage.size && (shapes_differ || then->is_steady != 0);
    if (storage.is_steady) {
      steady_ += storage.size;
    } else {
      born = {born.now + static_cast<double>(storage.size), born.then + static_cast<double>(then->size)};
    }
  }
  const auto add = [](Pair& sums, Pair more) {
    sums = {kWeightOfOlderSteps * sums.now + more.now, kWeightOfOlderSteps * sums.then + more.then};
  };
  add(born_, born);
  if (cursor > history_.begin()) add(seconds_, {step.seconds, history_[cursor].clock - history_[cursor - 1].clock});
}

double Predictor::Pair::ratio() const { return then > 0 ? std::clamp(now / then, 1 / kMostScaling, kMostScaling) : 1; }

void Predictor::note_death(const Pattern& storage) {
  history_.note_gap(storage, now_ + 1, true);
  if (storage.is_steady) steady_ -= storage.size;
  if (!storage.uses.empty()) loop_.forget(storage);
}

NextUse Predictor::next_use(const Pattern& storage) const {
  if (const auto next = from_loop(storage)) return *next;
  const Tick guessed = guess(storage);
  const auto arrival = sweep_.arrival_at(storage.last_use, now_);
  return arrival && *arrival < guessed ? NextUse{*arrival, true} : NextUse{guessed, false};
}

std::optional<NextUse> Predictor::from_loop(const Pattern& storage) const {
  const Tick period = loop_.period();
  if (loop_.is_in_a_loop() && storage.born + period + kYoungestAnchor <= now_) {
    const auto is_past = [&](const auto& use) { return use.tick + period <= now_; };
    const auto next = std::partition_point(storage.uses.begin(), storage.uses.end(), is_past);
    if (next != storage.uses.end() && storage.replaced_in != period) return NextUse{next->tick + period, true};
  }
  if (storage.expected == 0) return std::nullopt;
  const Tick patience = kLeastPatience + (storage.expected - storage.last_use) / 16;
  if (now_ > storage.expected + patience) return std::nullopt;
  return NextUse{storage.expected, !storage.expects_death && loop_.is_in_a_loop()};
}

// A storage is taken to stay idle for about as long as it has been, or as it was before its last use.
Tick Predictor::guess(const Pattern& storage) const {
  const Tick idle = now_ - storage.last_use;
  if (idle >= kIdleForGood) return kNever - storage.last_use;
  return now_ + 2 * idle + kLeastPatience / 4 + (storage.last_gap >= kLongRest ? 2 * kIdleForGood : 0);
}

void Predictor::look_ahead(double seconds, Outlook& outlook) const {
  outlook.clear();
  const History::Index end = history_.end();
  if (end < history_.begin() + 2) return outlook.push_back({now_ + 1, seconds, 0});
  // Outside a loop, the latest steps are taken to go on as they were.
  History::Index last = std::max(history_.begin(), excess(end, kStepsExtrapolated));
  double size_ratio = 1;
  double time_ratio = 1;
  if (loop_.is_in_a_loop()) {
    const bool is_passed = loop_.cursor() < end && history_[loop_.cursor()].tick + loop_.period() <= now_;
    last = std::clamp(excess(loop_.cursor(), is_passed ? 0 : 1), history_.begin(), end - 2);
    size_ratio = born_.ratio();
    time_ratio = seconds_.ratio();
  }

  const History::Step& from = history_[last];
  const History::Step& to = history_[end - 1];
  const auto above_start = [&](Bytes level, Bytes steady) {
    const double steady_growth = static_cast<double>(steady) - static_cast<double>(from.steady);
    return steady_growth + size_ratio * (static_cast<double>(level) - static_cast<double>(from.rest) - steady_growth);
  };
  double growth = 0;
  for (Tick round = 0;; ++round) {
    const auto rounds = static_cast<double>(round);
    for (History::Index at = last + 1; at < end;) {
      const auto growth_to = [&](Bytes peak) {
        return above_start(peak, history_[at].steady) + rounds * above_start(to.rest, to.steady);
      };
      // Far moments stand for whole blocks of steps, unless much is allocated in one.
      const bool is_block = outlook.size() >= kSingleSteps && at % History::kStepsInABlock == 0 &&
                            at + History::kStepsInABlock <= end &&
                            growth_to(history_.peak_of_block(at)) < growth + kMostGrowthInABlock;
      growth = std::max(growth, growth_to(is_block ? history_.peak_of_block(at) : history_[at].peak));
      outlook.push_back({history_[at].tick + (round + 1) * (now_ - from.tick),
                         time_ratio * (history_[at - 1].clock - from.clock + rounds * (to.clock - from.clock)),
                         growth});
      if (outlook.back().seconds >= seconds || outlook.size() == kMostMoments) return;
      at += is_block ? History::kStepsInABlock : 1;
    }
  }
}

}  // namespace mmgp::paging
