#include "components/vmm_alloc/core/pages.h"

#include <iterator>

#include "components/vmm_alloc/core/errors.h"

namespace mmgp {

Range Pages::add(Address at, const std::vector<Bytes>& sizes) {
  std::vector<Entry> fresh;
  Range all{at, at};
  for (const Bytes size : sizes) {
    fresh.push_back({Range::of(all.end, size), 0, std::make_unique<Page>(resources_, all.end, size)});
    all.end = all.end + size;
  }
  insert(std::move(fresh), all);
  listener_(all, true);
  return all;
}

Range Pages::add_borrowed(const std::vector<Borrowed>& pages) {
  Bytes size = 0;
  for (const Borrowed& page : pages) size += page.physical->size();
  const Range all = Range::of(resources_.home_space().find_gap(size), size);
  std::vector<Entry> fresh;
  for (const Borrowed& page : pages) {
    const Address at = fresh.empty() ? all.begin : fresh.back().home.end;
    fresh.push_back({Range::of(at, page.physical->size()), 0, std::make_unique<Page>(resources_, at, page)});
  }
  insert(std::move(fresh), all);
  borrowed_count_ += pages.size();
  borrowed_bytes_ += size;
  return all;
}

void Pages::remove(Range range) {
  MMGP_CHECK(around(range) == range);
  const auto first = entries_.begin() + static_cast<std::ptrdiff_t>(index_at(range.begin));
  const std::size_t count = count_in(range);
  const bool borrowed = !first->page->own;
  entries_.erase(first, first + static_cast<std::ptrdiff_t>(count));
  bytes_ -= range.size();
  if (!borrowed) return listener_(range, false);
  borrowed_count_ -= count;
  borrowed_bytes_ -= range.size();
}

Address Pages::first_home(Address address) const {
  const Entry& entry = entries_[index_at(address)];
  return entry.page->first_home + (address - entry.home.begin);
}

Range Pages::inside(Range range) const {
  const Range first = page_at(range.begin);
  const Range last = page_at(range.end - 1);
  return {first.begin == range.begin ? first.begin : first.end, last.end == range.end ? last.end : last.begin};
}

void Pages::note_use(Range range, bool in_use) {
  Entry& first = entries_[index_at(range.begin)];
  note_use_of(first, range, in_use);
  if (range.end > first.home.end) note_use_of(entries_[index_at(range.end - 1)], range, in_use);
}

void Pages::validate(const FreeRuns& free) const {
  Bytes bytes = 0;
  Address end{};
  for (const Entry& entry : entries_) {
    MMGP_CHECK(end <= entry.home.begin && entry.home == entry.page->mapping.range() && entry.used <= entry.home.size());
    end = entry.home.end;
    bytes += entry.home.size();
  }
  Bytes stranded = 0;
  free.largest_first([&](Run run) {
    const Range whole = inside(run.range);
    stranded += run.range.size() - (whole.empty() ? 0 : whole.size());
    return true;
  });
  MMGP_CHECK(bytes == bytes_ && stranded == stranded_bytes_);
}

void Pages::insert(std::vector<Entry> fresh, Range all) {
  resources_.grant_access(all);
  const auto before = std::partition_point(entries_.begin(), entries_.end(),
                                           [&](const Entry& entry) { return entry.home.begin < all.begin; });
  entries_.insert(before, std::make_move_iterator(fresh.begin()), std::make_move_iterator(fresh.end()));
  bytes_ += all.size();
}

std::size_t Pages::index_at(Address address) const {
  std::uint32_t& guess = guesses_[raw(address) / kBytesPerGuess % guesses_.size()];
  if (guess < entries_.size() && entries_[guess].home.contains(address)) return guess;
  const auto found = std::partition_point(entries_.begin(), entries_.end(),
                                          [&](const Entry& entry) { return entry.home.end <= address; });
  MMGP_CHECK(found != entries_.end() && found->home.contains(address));
  return guess = static_cast<std::uint32_t>(found - entries_.begin());
}

void Pages::note_use_of(Entry& entry, Range range, bool in_use) {
  if (range.contains(entry.home)) return;
  const auto stranded = [&] { return entry.used == 0 ? 0 : entry.home.size() - entry.used; };
  const Bytes before = stranded();
  const Bytes part = range.clip(entry.home).size();
  entry.used = in_use ? entry.used + part : entry.used - part;
  const Bytes after = stranded();
  stranded_bytes_ = stranded_bytes_ + after - before;
  partly_used_ = partly_used_ + (after > 0 ? 1 : 0) - (before > 0 ? 1 : 0);
}

}  // namespace mmgp
