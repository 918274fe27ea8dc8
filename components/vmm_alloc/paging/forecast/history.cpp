#include "components/vmm_alloc/paging/forecast/history.h"

namespace mmgp::paging {
namespace {

constexpr Bytes kLargestSize = ~Bytes{0} >> 1;
constexpr std::uint32_t kLongestGap = 0x7FFFFFFF;

template <class Item>
Item& place_in(std::vector<Item>& ring, std::uint64_t position) {
  return position == ring.size() ? ring.emplace_back() : ring[position];
}

}  // namespace

History::Index History::first_from(Tick tick) const {
  Index low = begin_;
  for (Index high = end_; low < high;) {
    const Index middle = low + (high - low) / 2;
    if ((*this)[middle].tick < tick) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

const History::Entry* History::entry_in_slot(Index step, std::uint32_t slot, std::size_t position) const {
  const std::uint64_t first = (*this)[step].first_entry;
  const std::uint64_t count = end_of_entries(step) - first;
  for (std::uint64_t tried = 0; tried < count; ++tried) {
    const Entry& entry = entries_[(first + (position + tried) % count) % kMostEntries];
    if (entry.slot == slot) return &entry;
  }
  return nullptr;
}

const History::Entry* History::entry_of(Index step, std::uint64_t serial) const {
  for (std::uint64_t at = (*this)[step].first_entry; at < end_of_entries(step); ++at) {
    if (entries_[at % kMostEntries].serial == serial) return &entries_[at % kMostEntries];
  }
  return nullptr;
}

void History::add_step(const Step& step) {
  Bytes& peak = place_in(block_peaks_, end_ % kMostSteps / kStepsInABlock);
  peak = end_ % kStepsInABlock == 0 ? step.peak : std::max(peak, step.peak);
  (place_in(steps_, end_ % kMostSteps) = step).first_entry = entries_end_;
  begin_ = std::max(begin_, excess(++end_ + kStepsInABlock, kMostSteps));
}

void History::add_entry(Pattern& storage, std::uint32_t slot) {
  place_in(entries_, entries_end_ % kMostEntries) = {storage.serial,   slot, 0, 0, 0, 0, storage.size & kLargestSize,
                                                     storage.is_steady};
  if (storage.first_entry == 0) storage.first_entry = entries_end_;
  storage.last_entry = entries_end_++;
  while (begin_ + 1 < end_ && (*this)[begin_].first_entry + kMostEntries < entries_end_) ++begin_;
}

void History::note_gap(const Pattern& storage, Tick now, bool has_died) {
  if (storage.last_entry == 0 || storage.last_entry + kMostEntries < entries_end_) return;
  Entry& entry = entries_[storage.last_entry % kMostEntries];
  entry.gap = static_cast<std::uint32_t>(std::clamp<Tick>(now - storage.last_use, 1, kLongestGap)) & kLongestGap;
  entry.is_last = has_died ? 1 : 0;
  if (!has_died || storage.is_rewritten || storage.first_entry + kMostEntries < entries_end_ ||
      now - storage.born > kLongestGap)
    return;
  Entry& first = entries_[storage.first_entry % kMostEntries];
  first.working_life = static_cast<std::uint32_t>(storage.last_use - storage.born);
  first.life = static_cast<std::uint32_t>(now - storage.born);
}

std::uint64_t History::end_of_entries(Index step) const {
  return step + 1 < end_ ? (*this)[step + 1].first_entry : entries_end_;
}

}  // namespace mmgp::paging
