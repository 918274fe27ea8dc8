#include "components/base/free_runs.h"

#include "components/base/check.h"

namespace mmgp {

Range FreeRuns::add(Range range, Epoch epoch) {
  auto next = by_end_.lower_bound(range.begin);
  const auto before = next != by_end_.end() && next->first == range.begin ? next++ : by_end_.end();
  MMGP_CHECK(!range.empty() && (next == by_end_.end() || next->second.run.range.begin >= range.end));
  total_ += range.size();
  if (before != by_end_.end()) {
    range.begin = before->second.run.range.begin;
    epoch = std::max(epoch, before->second.run.epoch);
    erase(before);
  }
  if (next != by_end_.end() && next->second.run.range.begin == range.end) {
    move_begin(next->second, range.begin, std::max(epoch, next->second.run.epoch));
    return next->second.run.range;
  }
  insert(next, {range, epoch});
  return range;
}

void FreeRuns::take(Range range) {
  auto at = by_end_.upper_bound(range.begin);
  MMGP_CHECK(at != by_end_.end());
  const Run run = at->second.run;
  MMGP_CHECK(!range.empty() && run.range.contains(range));
  total_ -= range.size();
  if (range.end == run.range.end) {
    at = erase(at);
  } else {
    move_begin(at->second, range.end, run.epoch);
  }
  if (run.range.begin != range.begin) insert(at, {{run.range.begin, range.begin}, run.epoch});
}

std::vector<Run> FreeRuns::take_all_in(Range range) {
  std::vector<Run> found;
  for (auto at = by_end_.upper_bound(range.begin); at != by_end_.end() && at->second.run.range.overlaps(range); ++at) {
    found.push_back({at->second.run.range.clip(range), at->second.run.epoch});
  }
  for (const Run run : found) take(run.range);
  return found;
}

std::optional<Run> FreeRuns::run_at(Address address) const {
  const auto at = by_end_.upper_bound(address);
  return at != by_end_.end() && at->second.run.range.contains(address) ? std::optional(at->second.run) : std::nullopt;
}

std::optional<Run> FreeRuns::last_run_before(Address end) const {
  const auto after = by_end_.upper_bound(end);
  return after == by_end_.begin() ? std::nullopt : std::optional(std::prev(after)->second.run);
}

bool FreeRuns::contains(Range range) const {
  const auto at = by_end_.upper_bound(range.begin);
  return at != by_end_.end() && at->second.run.range.contains(range);
}

std::optional<Run> FreeRuns::best_fit(Bytes size) const {
  rank_all();
  const auto at = by_size_.lower_bound({size, Address{}});
  return at == by_size_.end() ? std::nullopt : std::optional(*at->second);
}

std::optional<std::vector<Range>> FreeRuns::take_journal() const {
  rank_all();
  return std::exchange(journal_, std::vector<Range>{});
}

void FreeRuns::validate() const {
  MMGP_CHECK(by_size_.size() + unranked_.size() == by_end_.size());
  Bytes total = 0;
  std::optional<Address> previous_end;
  for (const auto& [end, entry] : by_end_) {
    const Range range = entry.run.range;
    MMGP_CHECK(range.end == end && !range.empty() && (!previous_end || *previous_end < range.begin));
    if (entry.unranked_at == kRanked) {
      MMGP_CHECK(entry.rank->second == &entry.run && entry.rank->first == std::pair(range.size(), end));
    } else {
      MMGP_CHECK(unranked_.at(entry.unranked_at) == &entry);
    }
    previous_end = end;
    total += range.size();
  }
  MMGP_CHECK(total == total_);
}

void FreeRuns::insert(ByEnd::iterator before, Run run) {
  auto node = spare_ends_.take(run.range.end);
  node.mapped() = {run, {}, unranked_.size()};
  unranked_.push_back(&by_end_.insert(before, std::move(node))->second);
}

void FreeRuns::move_begin(Entry& entry, Address begin, Epoch epoch) {
  entry.run.range.begin = begin;
  entry.run.epoch = epoch;
  if (entry.unranked_at != kRanked) return;
  spare_sizes_.keep(by_size_.extract(entry.rank));
  entry.unranked_at = unranked_.size();
  unranked_.push_back(&entry);
}

FreeRuns::ByEnd::iterator FreeRuns::erase(ByEnd::iterator at) {
  if (const std::size_t index = at->second.unranked_at; index == kRanked) {
    spare_sizes_.keep(by_size_.extract(at->second.rank));
  } else {
    unranked_[index] = unranked_.back();
    unranked_[index]->unranked_at = index;
    unranked_.pop_back();
  }
  spare_ends_.keep(by_end_.extract(at++));
  return at;
}

void FreeRuns::rank_all() const {
  for (; !unranked_.empty(); unranked_.pop_back()) {
    Entry& entry = *unranked_.back();
    auto node = spare_sizes_.take({entry.run.range.size(), entry.run.range.end});
    node.mapped() = &entry.run;
    entry.rank = by_size_.insert(std::move(node)).position;
    entry.unranked_at = kRanked;
    if (!journal_) continue;
    journal_->push_back(entry.run.range);
    if (journal_->size() > count()) journal_.reset();
  }
}

}  // namespace mmgp
