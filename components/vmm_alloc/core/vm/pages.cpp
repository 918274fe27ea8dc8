#include "components/vmm_alloc/core/vm/pages.h"

#include <iterator>

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

Range Pages::add(Address at, Bytes bytes, Bytes page, Residence residence, Bytes last_page) {
  const Range all = Range::of(at, bytes);
  const bool in_ram = residence == Residence::kRam;
  std::vector<Entry> fresh;
  const Range before_last{all.begin, all.end - last_page};
  for (; at < all.end; at = fresh.back().home.end) {
    const Range home = Range::of(at, page).clip(before_last.contains(at) ? before_last : all);
    fresh.push_back({home, 0, std::make_unique<Page>(resources_, at, home.size(), residence), in_ram});
  }
  insert(std::move(fresh), all);
  if (!in_ram) listener_(all, true);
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
  const bool borrowed = first->page->is_borrowed();
  const bool in_ram = first->in_ram;
  entries_.erase(first, first + static_cast<std::ptrdiff_t>(count));
  (in_ram ? ram_bytes_ : bytes_) -= range.size();
  if (in_ram) {
    ram_count_ -= count;
  } else if (borrowed) {
    borrowed_count_ -= count;
    borrowed_bytes_ -= range.size();
  } else if (!asleep_) {
    listener_(range, false);
  }
}

std::vector<Range> Pages::in_ram() const {
  std::vector<Range> all;
  for (const Entry& entry : entries_) {
    if (entry.in_ram) all.push_back(entry.home);
  }
  return all;
}

bool Pages::has_host_backup() const {
  return !asleep_ && std::any_of(entries_.begin(), entries_.end(),
                                 [](const Entry& entry) { return entry.page->backup != nullptr; });
}

void Pages::drop_host_backups() {
  if (asleep_) return;
  for (const Entry& entry : entries_) entry.page->backup.reset();
}

std::vector<Pages::Entry*> Pages::outside_spill() {
  std::vector<Entry*> all;
  for (Entry& entry : entries_) {
    if (!entry.in_ram) all.push_back(&entry);
  }
  return all;
}

void Pages::set_asleep(bool asleep) {
  if (std::exchange(asleep_, asleep) == asleep) return;
  for (const Entry* entry : outside_spill()) listener_(entry->home, !asleep);
}

void Pages::note_unspilled(Entry& entry) {
  entry.in_ram = false;
  --ram_count_;
  ram_bytes_ -= entry.home.size();
  bytes_ += entry.home.size();
  stranded_[true].change(entry.stranded(), 0);
  stranded_[false].change(0, entry.stranded());
  listener_(entry.home, true);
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
  MMGP_CHECK(bytes == bytes_ + ram_bytes_ && stranded == stranded_bytes(false) + stranded_bytes(true));
}

void Pages::insert(std::vector<Entry> fresh, Range all) {
  while (guesses_.size() < std::min<Bytes>(4 * (bytes_ + all.size()) / kBytesPerGuess, kMostGuesses))
    guesses_.resize(2 * guesses_.size());
  resources_.grant_access(all);
  const auto before = std::partition_point(entries_.begin(), entries_.end(),
                                           [&](const Entry& entry) { return entry.home.begin < all.begin; });
  const bool in_ram = fresh.front().in_ram;
  entries_.insert(before, std::make_move_iterator(fresh.begin()), std::make_move_iterator(fresh.end()));
  (in_ram ? ram_bytes_ : bytes_) += all.size();
  ram_count_ += in_ram ? fresh.size() : 0;
}

std::size_t Pages::index_at(Address address) const {
  std::uint32_t& guess = guesses_[raw(address) / kBytesPerGuess & (guesses_.size() - 1)];
  if (guess < entries_.size() && entries_[guess].home.contains(address)) return guess;
  const auto found = std::partition_point(entries_.begin(), entries_.end(),
                                          [&](const Entry& entry) { return entry.home.end <= address; });
  MMGP_CHECK(found != entries_.end() && found->home.contains(address));
  return guess = static_cast<std::uint32_t>(found - entries_.begin());
}

void Pages::note_use_of(Entry& entry, Range range, bool in_use) {
  if (range.contains(entry.home)) return;
  const Bytes before = entry.stranded();
  const Bytes part = range.clip(entry.home).size();
  entry.used = in_use ? entry.used + part : entry.used - part;
  stranded_[entry.in_ram].change(before, entry.stranded());
}

}  // namespace mmgp
