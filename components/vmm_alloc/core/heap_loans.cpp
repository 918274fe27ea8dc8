// How a heap keeps the books on bytes that are lent to it. What is not free counts as in use.
#include "components/vmm_alloc/core/errors.h"
#include "components/vmm_alloc/core/heap.h"

namespace mmgp {

Loan* Heap::find_loan(Address lender) {
  const auto found =
      std::find_if(loans_.begin(), loans_.end(), [&](const Loan& each) { return each.lender == lender; });
  return found == loans_.end() ? nullptr : &*found;
}

Loan& Heap::add_loan(const Heap& owner, const Place& block, Timeline& user) {
  std::vector<Pages::Borrowed> borrowed;
  const Bytes lead = block.for_each_page(owner.pages_, [&](Range page, const Physical* physical) {
    borrowed.push_back({physical, owner.pages_.first_home(page.begin)});
  });
  const Range pages = pages_.add_borrowed(borrowed);
  const Range bytes = Range::of(pages.begin + lead, block.range.size());
  Loan& loan = loans_.emplace_back(Loan{block.range.begin, pages, bytes, false, {{bytes, {&user, 0}}}});
  note_use(bytes, true);
  loan.for_each_margin([&](Range margin) { note_use(margin, true); });
  return loan;
}

void Heap::open_loan(Loan& loan, Arena& arena) {
  loan.open = true;
  for (const Loan::Withheld& each : std::exchange(loan.withheld, {})) {
    if (order_after(each.last_use, arena.timeline)) {
      note_use(each.range, false);
      arena.free.add(each.range, timeline_.now());
    } else {
      loan.withheld.push_back(each);
    }
  }
}

void Heap::close_loan(Address lender) {
  Loan* loan = find_loan(lender);
  if (!loan || !loan->open) return;
  loan->open = false;
  withhold(*loan);
}

void Heap::close_loans() {
  for (Loan& loan : loans_) loan.estate ? pass_on(loan) : close_loan(loan.lender);
}

bool Heap::free_lender(Arena& arena, const Place& place) {
  Loan* loan = find_loan(place.range.begin);
  if (!loan) return false;
  leave(arena, place);
  loan->lender = {};
  loan->open = false;
  Loan::Estate& estate = loan->estate.emplace(Loan::Estate{{&arena.timeline, timeline_.now()}, {}, {}});
  place.for_each_home([&](Range home) {
    estate.homes.push_back(home);
    estate.owed.add(home);
  });
  withhold(*loan);
  return true;
}

bool Heap::in_closed_loan(const Place& place) const {
  return std::any_of(loans_.begin(), loans_.end(), [&](const Loan& each) { return !each.open && each.touches(place); });
}

bool Heap::can_repay(bool graphs_are_gone) const {
  return std::any_of(loans_.begin(), loans_.end(), [&](const Loan& each) { return can_repay(each, graphs_are_gone); });
}

bool Heap::can_repay(const Loan& loan, bool graphs_are_gone) const {
  return (graphs_are_gone || !loan.captured) && loan.is_unused() && !is_behind_estate(loan.pages);
}

// Such pages are still mapped at the estate's loan, though none of their bytes may be in use.
bool Heap::is_behind_estate(Range pages) const {
  return std::any_of(loans_.begin(), loans_.end(), [&](const Loan& loan) {
    return loan.estate && std::any_of(loan.estate->homes.begin(), loan.estate->homes.end(),
                                      [&](Range home) { return home.overlaps(pages); });
  });
}

std::optional<Address> Heap::repay_a_loan(bool graphs_are_gone) {
  for (Loan& each : loans_) pass_on(each);
  const auto loan =
      std::find_if(loans_.begin(), loans_.end(), [&](const Loan& each) { return can_repay(each, graphs_are_gone); });
  if (loan == loans_.end()) return std::nullopt;
  MMGP_CHECK(!loan->estate || loan->estate->owed.total() == 0);
  for (const Loan::Withheld& each : loan->withheld) note_use(each.range, false);
  loan->for_each_margin([&](Range margin) { note_use(margin, false); });
  FreeRuns doomed;
  doomed.add(loan->pages);
  views_.forget_pages(doomed);
  pages_.remove(loan->pages);
  peak_in_use_ = std::max(in_use_, excess(peak_in_use_, loan->pages.size()));
  const Address lender = loan->lender;
  loans_.erase(loan);
  return lender;
}

// A library's small buffers and the state of random generators are made at first use, and then kept. They must not
// share a byte with a graph's input.
std::optional<Place> Heap::place_outside_loans(Arena& arena, Bytes size) {
  std::vector<std::pair<Arena*, Run>> hidden;
  for (const Loan& loan : loans_) {
    if (loan.open) take_free(loan.bytes, [&](Arena& holder, Run run) { hidden.emplace_back(&holder, run); });
  }
  const auto put_back = [](decltype(hidden)* runs) {
    for (const auto& [holder, run] : *runs) holder->free.add(run.range, run.epoch);
  };
  const std::unique_ptr<decltype(hidden), decltype(put_back)> restore(&hidden, put_back);
  return place(arena, size);
}

bool Heap::order_after(Loan::Use use, Timeline& stream) {
  return use.stream == &stream || timeline_.make_wait(stream, use.epoch);
}

void Heap::withhold(Loan& loan) {
  take_free(loan.bytes, [&](Arena& holder, Run run) {
    note_use(run.range, true);
    loan.withheld.push_back({run.range, {&holder.timeline, run.epoch}});
  });
  pass_on(loan);
}

void Heap::pass_on(Loan& loan) {
  if (!loan.estate) return;
  Loan::Estate& estate = *loan.estate;
  for (Loan::Withheld& each : loan.withheld) {
    Timeline& user = *each.last_use.stream;
    if (each.passed_on || !order_after(estate.freed, user)) continue;
    each.passed_on = true;
    Address at = loan.bytes.begin;
    for (const Range home : estate.homes) {
      const Range part = Range::of(at, home.size()).clip(each.range);
      if (!part.empty()) pass_on(estate, Range::of(home.begin + (part.begin - at), part.size()), arena_of(user));
      at = at + home.size();
    }
  }
}

void Heap::pass_on(Loan::Estate& estate, Range home, Arena& arena) {
  const Range before = estate.owed.run_at(home.begin).value_or(Run{}).range;
  estate.owed.take(home);
  note_use(before, false);
  for (const Range rest : {Range{before.begin, home.begin}, Range{home.end, before.end}}) {
    if (!rest.empty()) note_use(rest, true);
  }
  arena.free.add(home, timeline_.now());
  withhold_closed(Place{home});
}

void Heap::withhold_closed(const Place& freed) {
  for (Loan& loan : loans_) {
    if (!loan.open && loan.touches(freed)) withhold(loan);
  }
}

void Heap::take_free(Range range, const std::function<void(Arena&, Run)>& visit) {
  for (const auto& arena : arenas_) {
    for (const Run run : arena->free.take_all_in(range)) visit(*arena, run);
  }
}

void Heap::note_use(Range range, bool in_use) {
  pages_.note_use(range, in_use);
  in_use_ = in_use ? in_use_ + range.size() : in_use_ - range.size();
}

}  // namespace mmgp
