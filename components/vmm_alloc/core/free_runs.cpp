#include "components/vmm_alloc/core/free_runs.h"

#include "components/vmm_alloc/core/errors.h"

namespace mmgp {

Range FreeRuns::add(Range range, Epoch epoch) {
  auto next = by_end_.lower_bound(range.begin);
  const auto before = next != by_end_.end() && next->first == range.begin ? next++ : by_end_.end();
  MMGP_CHECK(!range.empty() && (next == by_end_.end() || run_of(*next->second).range.begin >= range.end));
  total_ += range.size();
  if (before != by_end_.end()) {
    const Run earlier = run_of(*before->second);
    range.begin = earlier.range.begin;
    epoch = std::max(epoch, earlier.epoch);
    erase(before);
  }
  if (next != by_end_.end() && run_of(*next->second).range.begin == range.end) {
    move_begin(next, range.begin, std::max(epoch, next->second->second));
    return {range.begin, next->first};
  }
  insert(next, {range, epoch});
  return range;
}

void FreeRuns::take(Range range) {
  auto at = by_end_.upper_bound(range.begin);
  MMGP_CHECK(at != by_end_.end());
  const Run run = run_of(*at->second);
  MMGP_CHECK(!range.empty() && run.range.contains(range));
  total_ -= range.size();
  if (range.end == run.range.end) {
    at = erase(at);
  } else {
    move_begin(at, range.end, run.epoch);
  }
  if (run.range.begin != range.begin) insert(at, {{run.range.begin, range.begin}, run.epoch});
}

std::optional<Run> FreeRuns::run_at(Address address) const {
  const auto at = by_end_.upper_bound(address);
  if (at == by_end_.end()) return std::nullopt;
  const Run run = run_of(*at->second);
  return run.range.contains(address) ? std::optional(run) : std::nullopt;
}

bool FreeRuns::contains(Range range) const {
  const auto run = run_at(range.begin);
  return run && run->range.contains(range);
}

std::optional<Run> FreeRuns::best_fit(Bytes size) const {
  const auto at = by_size_.lower_bound({size, Address{}});
  return at == by_size_.end() ? std::nullopt : std::optional(run_of(*at));
}

void FreeRuns::validate() const {
  MMGP_CHECK(by_size_.size() == by_end_.size());
  Bytes total = 0;
  std::optional<Address> previous_end;
  for (const auto& [end, entry] : by_end_) {
    const Range range = run_of(*entry).range;
    MMGP_CHECK(range.end == end && !range.empty() && (!previous_end || *previous_end < range.begin));
    previous_end = end;
    total += range.size();
  }
  MMGP_CHECK(total == total_);
}

void FreeRuns::insert(ByEnd::iterator before, Run run) {
  auto by_size = spare_sizes_.take({run.range.size(), run.range.end});
  auto by_end = spare_ends_.take(run.range.end);
  by_size.mapped() = run.epoch;
  by_end.mapped() = by_size_.insert(std::move(by_size)).position;
  by_end_.insert(before, std::move(by_end));
}

void FreeRuns::move_begin(ByEnd::iterator at, Address begin, Epoch epoch) {
  auto node = by_size_.extract(at->second);
  node.key().first = at->first - begin;
  node.mapped() = epoch;
  at->second = by_size_.insert(std::move(node)).position;
}

FreeRuns::ByEnd::iterator FreeRuns::erase(ByEnd::iterator at) {
  spare_sizes_.keep(by_size_.extract(at->second));
  spare_ends_.keep(by_end_.extract(at++));
  return at;
}

}  // namespace mmgp
