#include "components/vmm_alloc/ledger/ledger.h"

#include <tuple>
#include <utility>

#include "components/vmm_alloc/driver/os.h"

namespace mmgp {
namespace {

constexpr std::chrono::seconds kMemoryOfHighs{60};

}  // namespace

void Ledger::record_allocation(int device, Address address, Bytes size, Levels now, Away away, Record record) noexcept
    try {
  Gauges& gauges = gauges_of(device);
  const bool is_recorded = record != Record::kPeakAlone, is_counted = record == Record::kEntryAndTotals;
  const Attribution::Caller caller = is_recorded ? Attribution::look_at_caller(size) : Attribution::Caller{};
  if (caller.role != Role::kUnknown) gauges.small.note_training();
  const Lock lock(mutex_);
  gauges.note(now);  // Under the lock, so that no moment has these bytes and lacks their entry.
  const auto time = os::coarse_now();
  if (is_recorded) {
    // Half of the table is kept for the allocations that must be recorded.
    const std::size_t capacity = size >= kLarge || is_counted ? Origins::kCapacity : Origins::kCapacity / 2;
    const OriginId origin = attribution_.origin_of(caller, capacity);
    if (is_counted) {
      Totals& totals = totals_of(origin);
      ++totals.count;
      totals.bytes += size;
    }
    Book& book = book_of(device);
    const bool is_backward = caller.autograd.backward != Autograd::Backward::kNone;
    if (caller.role == Role::kActivation && !is_backward && std::exchange(book.has_run_backward, false))
      book.most_saved = 0;
    book.has_run_backward = book.has_run_backward || is_backward;
    add(device, {address, size, away, time, origin, is_counted ? totals_number_ : 0});
  }
  if (now.allocated > gauges.lowest_peak.load(kRelaxed)) raise_peaks(device, now.allocated, time);
} catch (const std::exception&) {
  return;
}

void Ledger::record_free(int device, Address address, Bytes allocated) noexcept try {
  const Lock lock(mutex_);
  gauges_of(device).allocated.store(allocated, kRelaxed);
  if (const auto entry = remove(device, address); entry && entry->counted_in == totals_number_) {
    Totals& totals = totals_of(entry->origin);
    ++totals.freed;
    totals.lifetimes += in_seconds(os::coarse_now() - entry->born);
  }
} catch (const std::exception&) {
  return;
}

void Ledger::note_move(int device, Address from, Address to, Away away) noexcept try {
  const Lock lock(mutex_);
  const Entries::Entry* found = book_of(device).entries.find(from);
  if (!found || (from == to && found->away.kind == away.kind && found->away.bytes == away.bytes)) return;
  Entries::Entry entry = *found;
  remove(device, from);  // The peaks so far keep the place that it had then.
  std::tie(entry.at, entry.away) = std::pair(to, away);
  add(device, entry);
} catch (const std::exception&) {
  return;
}

void Ledger::note_inherited(int device, Bytes size, Levels now) noexcept try {
  const Lock lock(mutex_);
  gauges_of(device).note(now);
  const auto time = os::coarse_now();
  const auto before = remove(device, Address{});  // The inherited entry is kept at address 0, which no block has.
  if (size > 0) add(device, {Address{}, size, {}, before ? before->born : time, Origins::kInherited});
  raise_peaks(device, now.allocated, time);
} catch (const std::exception&) {
  return;
}

bool Ledger::claim(int device, Address address, const Claim& claim, Bytes size) {
  const Lock lock(mutex_);
  Book& book = book_of(device);
  Entries::Entry* const entry = book.entries.find(address);
  if (!entry && size == 0) return false;
  const OriginId before = entry ? entry->origin : Origins::kUnseen;
  const OriginId origin = attribution_.origins.variant_of(before, claim.role, claim.inner, claim.outer);
  if (!entry) {
    add(device, {address, size, {}, os::coarse_now(), origin});
  } else if (origin != before) {
    if (entry->counted_in == totals_number_) {
      ++totals_of(origin).count, totals_of(origin).bytes += entry->size;
      --totals_of(before).count, totals_of(before).bytes -= entry->size;
    }
    book.saved -= saved_in(*entry);
    entry->origin = origin;
    book.saved += saved_in(*entry);
    ++book.changes;
  }
  return true;
}

Bytes Ledger::unclaimed(int device, double seconds) {
  const Lock lock(mutex_);
  const auto time = os::coarse_now();
  const Origins& origins = locked_origins();
  Bytes sum = 0;
  book_of(device).entries.for_each([&](const Entries::Entry& entry) {
    if (origins.role_of(entry.origin) == Role::kUnknown && in_seconds(time - entry.born) >= seconds) sum += entry.size;
  });
  return sum;
}

OriginId Ledger::origin_of_caller(Bytes size) {
  const Attribution::Caller caller = Attribution::look_at_caller(size);
  const Lock lock(mutex_);
  return attribution_.origin_of(caller);
}

std::vector<int> Ledger::devices() const {
  std::vector<int> used;
  for (std::size_t device = 0; device < gauges_.size(); ++device) {
    if (gauges_[device].used) used.push_back(static_cast<int>(device));
  }
  return used;
}

Ledger::Activity Ledger::take_activity(int device) {
  const Lock lock(mutex_);
  Gauges& gauges = gauges_of(device);
  Book& book = book_of(device);
  if (const auto time = os::coarse_now(); time - book.highs_forgotten >= kMemoryOfHighs) {
    book.highs_forgotten = time;
    gauges.small.forget_old_highs();
  }
  return {gauges.allocated, gauges.recent_allocated.exchange(0), gauges.recent_reserved.exchange(0), book.changes};
}

std::uint32_t Ledger::begin_phase() {
  const Lock lock(mutex_);
  ++phase_;
  for (const int device : devices()) restart_peak(device, When::kPeakOfPhase);
  return phase_;
}

Ledger::Moment Ledger::moment(int device, When when, Bytes least) {
  Lock lock(mutex_);
  Entries& entries = book_of(device).entries;
  const auto time = os::coarse_now();
  const Entries::Level level =
      when == When::kNow ? level_of(device, gauges_of(device).allocated, time) : entries.peak(when);
  Moment moment{level.total, level.time == Entries::Time{} ? 0 : in_seconds(time - level.time), level.phase,
                level.most_saved, entries.gather(when, level.time, least)};
  if (when == When::kPeakOfWindow) restart_peak(device, when);
  lock.unlock();
  std::sort(moment.groups.begin(), moment.groups.end(), [](const Group& one, const Group& other) {
    return std::pair(other.bytes, one.origin) < std::pair(one.bytes, other.origin);
  });
  return moment;
}

std::vector<Ledger::Group> Ledger::largest(int device, Bytes least, std::size_t most) {
  std::vector<Group> all;
  {
    const Lock lock(mutex_);
    const auto time = os::coarse_now();
    book_of(device).entries.for_each([&](const Entries::Entry& entry) {
      if (entry.size < least) return;
      const auto age = static_cast<float>(in_seconds(time - entry.born));
      all.push_back({entry.origin, 1, entry.size, entry.size, entry.away.bytes, age, age, entry.away.kind, 0});
    });
  }
  const auto end = all.begin() + static_cast<std::ptrdiff_t>(std::min(most, all.size()));
  std::partial_sort(all.begin(), end, all.end(), [](const Group& one, const Group& other) {
    return std::pair(one.bytes, one.oldest) > std::pair(other.bytes, other.oldest);
  });
  all.erase(end, all.end());
  return all;
}

std::vector<Ledger::Totals> Ledger::totals() {
  const Lock lock(mutex_);
  std::vector<Totals> used;
  for (std::size_t origin = 0; origin < totals_.size(); ++origin) {
    if (totals_[origin].count > 0) used.emplace_back(totals_[origin]).origin = origin;
  }
  return used;
}

void Ledger::reset_totals() {
  const Lock lock(mutex_);
  totals_.clear();
  ++totals_number_;
}

std::string Ledger::class_name(std::uint32_t number) {
  const Lock lock(mutex_);
  return attribution_.origins.class_name(number);
}

Origins::Description Ledger::describe(OriginId origin) {
  const Lock lock(mutex_);
  return attribution_.origins.describe(origin);
}

std::string Ledger::describe_stack(std::uint32_t stack) {
  const Lock lock(mutex_);
  return attribution_.origins.describe_stack(stack);
}

void Ledger::add(int device, const Entries::Entry& entry) {
  Book& book = book_of(device);
  book.entries.add(entry);
  book.most_saved = std::max(book.most_saved, book.saved += saved_in(entry));
  ++book.changes;
  if (entry.size < kLarge) small_entries_like(entry.at).fetch_add(1, kRelaxed);
}

std::optional<Entries::Entry> Ledger::remove(int device, Address address) {
  Book& book = book_of(device);
  Entries::Entry* const found = book.entries.find(address);
  if (!found) return std::nullopt;
  book.saved -= saved_in(*found);
  ++book.changes;
  if (found->size < kLarge) small_entries_like(address).fetch_sub(1, kRelaxed);
  return book.entries.remove(*found);
}

Ledger::Totals& Ledger::totals_of(OriginId origin) {
  if (origin >= totals_.size()) totals_.resize(origin + 1);
  return totals_[origin];
}

Entries::Level Ledger::level_of(int device, Bytes allocated, Entries::Time time) {
  return {allocated, time, phase_, book_of(device).most_saved};
}

Bytes Ledger::saved_in(const Entries::Entry& entry) const {
  return attribution_.origins.role_of(entry.origin) == Role::kActivation ? entry.size : 0;
}

void Ledger::raise_peaks(int device, Bytes allocated, Entries::Time time) {
  Entries& entries = book_of(device).entries;
  for (const When which : {When::kHighest, When::kPeakOfPhase, When::kPeakOfWindow}) {
    if (allocated > entries.peak(which).total) entries.set_peak(which, level_of(device, allocated, time));
  }
  update_lowest_peak(device);
}

void Ledger::restart_peak(int device, When which) {
  book_of(device).entries.set_peak(which, level_of(device, gauges_of(device).allocated, os::coarse_now()));
  update_lowest_peak(device);
}

void Ledger::update_lowest_peak(int device) {
  const Entries& entries = book_of(device).entries;
  const Bytes lowest = std::min(entries.peak(When::kPeakOfPhase).total, entries.peak(When::kPeakOfWindow).total);
  gauges_of(device).lowest_peak.store(std::min(lowest, entries.peak(When::kHighest).total), kRelaxed);
}

}  // namespace mmgp
