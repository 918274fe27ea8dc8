#include "components/vmm_alloc/paging/planner/planner.h"

namespace mmgp::paging {
namespace {

constexpr Bytes kLowIfFreeIsOneIn = 8;
constexpr Tick kTicksBetweenLooks = 1024;
constexpr Tick kOldestPlanningForecast = 128;
constexpr Tick kOldestEvictingForecast = 32;
constexpr double kSecondsBetweenPlans = 200e-6;
constexpr Tick kShortestWorkingLife = 64;
constexpr int kMostFetchesForeseen = 1024;

double as_double(Bytes bytes) { return static_cast<double>(bytes); }
// The outlook is as long as the bus would take to replace this share of the VRAM.
constexpr double kShareInTheOutlook = 0.6;
constexpr double kShareInTransit = 0.1;
// Copies are planned as if they took this many times as long, and had to be done this many seconds early.
constexpr double kFetchMargin = 1.5;
constexpr double kSaveMargin = 2;
constexpr double kSecondsEarly = 0.0015;
// A queued copy cannot be taken back. So only this many seconds of them are queued beyond the next steps' own time.
constexpr double kFetchBacklog = 0.0015;
constexpr double kSaveBacklog = 0.02;
constexpr Tick kTicksInTheBacklog = 4;
constexpr double kLeastAbsenceOverSave = 1.5;

}  // namespace

void Planner::note_shortage(StreamRef stream, Bytes request) {
  agenda_.set_kept(true);
  agenda_.refresh(kOldestEvictingForecast);
  const Bytes allocated = levels(stream).allocated;
  supply_.note_shortfall(excess(allocated + request, capacity_));
}

void Planner::rest() {
  agenda_.set_kept(false);
  next_look_at_level_ = 0;
}

void Planner::after_step(StreamRef stream, Bytes allocated) {
  if (allocated >= next_look_at_level_ || predictor_.now() >= next_look_at_tick_) watch_level(stream, allocated);
  if (!agenda_.is_kept() || bus_.clock() < planned_at_ + kSecondsBetweenPlans) return;
  if (bus_.streams().may_be_capturing()) return;
  planned_at_ = bus_.clock();
  if (agenda_.refresh(kOldestPlanningForecast)) bus_.tidy_up();
  predictor_.look_ahead(kShareInTheOutlook * costs_.seconds_to_copy(capacity_), outlook_);
  fetch_ahead(stream);
  if (!evictor_.is_enabled()) return;
  save_ahead(stream);
  if (needs_.back() > 0) save_those_that_retire();
}

bool Planner::fetch(Storage& storage, Evictor::Terms terms) {
  const int holds = storage.holds;
  while (storage.is_away() && !storage.is_dead && !storage.fixed_by && storage.holds == holds) {
    const Fetch outcome = moves_.fetch(storage);
    if (outcome != Fetch::kNoRoom) return agenda_.update(storage), outcome == Fetch::kStarted;
    const Bytes missing = std::max<Bytes>(excess(storage.size, levels(storage.home).free), 1);
    if (evictor_.evictable(terms.after, missing) < missing || evictor_.evict(missing, terms) == 0) break;
  }
  return false;
}

bool Planner::has_room_to_spare(const Storage& storage) {
  return as_double(levels(storage.home).free) >=
         as_double(storage.size + capacity_ / kLowIfFreeIsOneIn) + outlook_.back().growth;
}

PagingRoom::Levels Planner::levels(StreamRef stream, bool asks_driver) {
  const PagingRoom::Levels now = device_.call(&PagingRoom::levels, stream, asks_driver);
  capacity_ = excess(now.allocated, moves_.paged_out().current) + now.free;
  return now;
}

void Planner::watch_level(StreamRef stream, Bytes allocated) {
  const PagingRoom::Levels now = levels(stream, true);
  next_look_at_tick_ = predictor_.now() + kTicksBetweenLooks;
  next_look_at_level_ = agenda_.is_kept() ? ~Bytes{0} : allocated + now.free / 4;
  if (!evictor_.is_enabled() || now.free + now.recoverable >= capacity_ / kLowIfFreeIsOneIn) return;
  agenda_.set_kept(true);
  supply_.stay_ahead();
  if (now.overdrawn > 0) repay(stream, now.overdrawn);
}

// The limit has been lowered, or libraries have taken the headroom.
void Planner::repay(StreamRef stream, Bytes overdrawn) {
  if (bus_.streams().may_be_capturing()) return;
  evictor_.evict(excess(overdrawn, levels(stream).free), {});
  if (levels(stream).free > 0) device_.empty_cache(kMainPool);
}

void Planner::fetch_ahead(StreamRef stream) {
  while (!agenda_.away().empty()) {
    const auto next = (*agenda_.away().begin())->shared_from_this();
    const Tick due = next->next.due;
    if (due > outlook_.back().tick) return;
    const Predictor::Moment& then = moment_at(due);
    const double needed = as_double(next->size) + then.growth - as_double(levels(stream).free);
    if (is_backed_up(Direction::kIn, kFetchBacklog)) return;
    // An arriving storage takes both VRAM and RAM.
    const bool is_much_arriving = as_double(agenda_.bytes_arriving()) > kShareInTransit * as_double(capacity_);
    if (is_much_arriving && (needed > 0 || !supply_.has_room_beside(agenda_.bytes_arriving()))) return;
    // A victim that came back soon after this one would only take its place in the queue.
    const Tick after = due + excess(due, predictor_.now()) + 1;
    if (needed > 0) {
      const auto bytes = static_cast<Bytes>(needed);
      if (!is_bus_needed_now() || evictor_.evictable(after, bytes) < bytes) return;
    }
    if (!fetch(*next, {after, 0})) return;
  }
}

bool Planner::is_bus_needed_now() const {
  double busy = bus_.backlog(Direction::kIn);
  auto moment = outlook_.begin();
  int seen = 0;
  for (const Storage* each : agenda_.away()) {
    if (each->next.due > outlook_.back().tick || ++seen > kMostFetchesForeseen) break;
    // The next plan may be a whole step away.
    while (moment + 1 != outlook_.end() && moment[1].tick <= each->next.due) ++moment;
    busy += costs_.seconds_to_copy(each->size);
    const double until_next_plan = outlook_.size() > 1 ? outlook_[1].seconds : 0;
    if (kFetchMargin * busy + kSecondsEarly + until_next_plan >= moment->seconds) return true;
  }
  return false;
}

// The *debt* is the bytes that must be on their way out by now, for the bus to free enough VRAM in time.
void Planner::save_ahead(StreamRef stream) {
  const double free = as_double(levels(stream).free);
  const double most_in_transit = as_double(capacity_) * kShareInTransit;
  const double rate = costs_.bus_rate() / kSaveMargin;
  needs_.clear();
  double debt = 0;
  double fetched = 0;
  auto next_fetch = agenda_.away().begin();
  for (const Predictor::Moment& moment : outlook_) {
    for (; next_fetch != agenda_.away().end() && (*next_fetch)->next.due <= moment.tick && fetched < most_in_transit;
         ++next_fetch) {
      fetched += as_double((*next_fetch)->size);
    }
    needs_.push_back(moment.growth + fetched - free);
    debt = std::max(debt, needs_.back() - rate * std::max(moment.seconds - kSecondsEarly, 0.0));
  }

  double covered = 0;
  std::size_t first_short = 0;
  const Queue& all = agenda_.in_vram();
  for (auto at = all.rbegin(); at != all.rend() && covered < debt; ++at) {
    Storage& each = **at;
    while (first_short < needs_.size() && needs_[first_short] <= covered) ++first_short;
    if (first_short == needs_.size() || each.next.due <= outlook_[first_short].tick) return;
    if (!each.twin) {
      const double backlog = bus_.backlog(Direction::kOut);
      if (is_backed_up(Direction::kOut, kSaveBacklog)) return;
      const bool stays_away =
          each.next.due > outlook_.back().tick ||
          moment_at(each.next.due).seconds > kLeastAbsenceOverSave * (backlog + costs_.seconds_to_copy(each.size));
      if (!stays_away) continue;
      if (!supply_.save(each, false)) return;
    }
    covered += as_double(each.size);
  }
}

// Such as gradients, which live on while the optimizer makes its temporaries. They are needed soon, and so are no
// victims yet. But once they have been saved, they can leave at no cost.
void Planner::save_those_that_retire() {
  double saved = 0;
  for (Storage* each : agenda_.in_vram()) {
    if (bus_.backlog(Direction::kOut) > kSecondsEarly || each->next.due > outlook_.back().tick) return;
    if (each->is_rewritten || each->retires_at < each->born + kShortestWorkingLife ||
        each->retires_at < predictor_.now() || each->retires_at >= outlook_.back().tick) {
      continue;
    }
    const auto need_at = [&](Tick tick) {
      return needs_[static_cast<std::size_t>(&moment_at(tick) - outlook_.data())];
    };
    const double rise = moment_at(each->dies_at - 1).growth - moment_at(each->retires_at).growth;
    if (std::min(rise, need_at(each->dies_at - 1)) <= saved) continue;
    if (!each->twin && !supply_.save(*each, false)) return;
    saved += as_double(each->size);
  }
}

bool Planner::is_backed_up(Direction direction, double seconds) const {
  return bus_.backlog(direction) > seconds + 2 * moment_at(predictor_.now() + kTicksInTheBacklog).seconds;
}

const Predictor::Moment& Planner::moment_at(Tick tick) const {
  const auto is_before = [&](const Predictor::Moment& each) { return each.tick <= tick; };
  return *std::prev(std::partition_point(outlook_.begin() + 1, outlook_.end(), is_before));
}

}  // namespace mmgp::paging
