#include "components/vmm_alloc/core/heap/loans.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {

Loan* Loans::find(Address lender) {
  const auto found =
      std::find_if(loans_.begin(), loans_.end(), [&](const Loan& each) { return each.lender == lender; });
  return found == loans_.end() ? nullptr : &*found;
}

Loan& Loans::add(const Pages& owner, const Place& block, Timeline& user) {
  std::vector<Pages::Borrowed> borrowed;
  const Bytes lead = block.for_each_page(owner, [&](Range page, const PhysicalPage* physical) {
    borrowed.push_back({physical, owner.first_home(page.begin)});
  });
  const Range pages = pages_.add_borrowed(borrowed);
  const Range bytes = Range::of(pages.begin + lead, block.range.size());
  Loan& loan = loans_.emplace_back(Loan{block.range.begin, pages, bytes, false, {{bytes, {&user, 0}}}});
  note_use(bytes, true);
  loan.for_each_margin([&](Range margin) { note_use(margin, true); });
  return loan;
}

void Loans::open(Loan& loan, Arena& arena) {
  loan.open = true;
  for (const Loan::Quarantined& each : std::exchange(loan.quarantined, {})) {
    if (order_after(each.last_use, arena.timeline)) {
      note_use(each.range, false);
      arena.free.add(each.range, timeline_.now());
    } else {
      loan.quarantined.push_back(each);
    }
  }
}

void Loans::close(Address lender) {
  Loan* loan = find(lender);
  if (!loan || !loan->open) return;
  loan->open = false;
  quarantine(*loan);
}

void Loans::close_all() {
  for (Loan& loan : loans_) loan.freed_lender ? return_to_first_home(loan) : close(loan.lender);
}

void Loans::note_capture() {
  for (Loan& loan : loans_) loan.captured = loan.captured || !loan.is_unused();
}

void Loans::note_lender_freed(Loan& loan, Arena& arena, const Place& place) {
  loan.lender = {};
  loan.open = false;
  Loan::FreedLender& freed_lender =
      loan.freed_lender.emplace(Loan::FreedLender{{&arena.timeline, timeline_.now()}, {}, {}});
  place.for_each_home([&](Range home) {
    freed_lender.homes.push_back(home);
    freed_lender.owed.add(home);
  });
  quarantine(loan);
}

bool Loans::is_in_closed_loan(const Place& place) const {
  return std::any_of(loans_.begin(), loans_.end(), [&](const Loan& each) { return !each.open && each.touches(place); });
}

bool Loans::can_repay(bool graphs_are_gone) const {
  return std::any_of(loans_.begin(), loans_.end(), [&](const Loan& each) { return can_repay(each, graphs_are_gone); });
}

bool Loans::can_repay(const Loan& loan, bool graphs_are_gone) const {
  return (graphs_are_gone || !loan.captured) && loan.is_unused() && !backs_freed_lender(loan.pages);
}

bool Loans::backs_freed_lender(Range pages) const {
  return std::any_of(loans_.begin(), loans_.end(), [&](const Loan& loan) {
    return loan.freed_lender && std::any_of(loan.freed_lender->homes.begin(), loan.freed_lender->homes.end(),
                                            [&](Range home) { return home.overlaps(pages); });
  });
}

std::optional<Address> Loans::repay_one(bool graphs_are_gone) {
  for (Loan& each : loans_) return_to_first_home(each);
  const auto loan =
      std::find_if(loans_.begin(), loans_.end(), [&](const Loan& each) { return can_repay(each, graphs_are_gone); });
  if (loan == loans_.end()) return std::nullopt;
  MMGP_CHECK(!loan->freed_lender || loan->freed_lender->owed.total() == 0);
  for (const Loan::Quarantined& each : loan->quarantined) note_use(each.range, false);
  loan->for_each_margin([&](Range margin) { note_use(margin, false); });
  FreeRuns doomed;
  doomed.add(loan->pages);
  views_.forget_pages(doomed);
  pages_.remove(loan->pages);
  usage_.peak_in_use = std::max(usage_.in_use, excess(usage_.peak_in_use, loan->pages.size()));
  const Address lender = loan->lender;
  loans_.erase(loan);
  return lender;
}

std::optional<Place> Loans::place_outside(const std::function<std::optional<Place>()>& place) {
  std::vector<std::pair<Arena*, Run>> hidden;
  for (const Loan& loan : loans_) {
    if (loan.open) take_free(loan.bytes, [&](Arena& holder, Run run) { hidden.emplace_back(&holder, run); });
  }
  const auto put_back = [](decltype(hidden)* runs) {
    for (const auto& [holder, run] : *runs) holder->free.add(run.range, run.epoch);
  };
  const std::unique_ptr<decltype(hidden), decltype(put_back)> restore(&hidden, put_back);
  return place();
}

void Loans::add_kept_bytes(FreeRuns& all) const {
  for (const Loan& loan : loans_) {
    loan.for_each_margin([&](Range margin) { all.add(margin); });
    for (const Loan::Quarantined& each : loan.quarantined) all.add(each.range);
    if (const auto& lender = loan.freed_lender) {
      lender->owed.largest_first([&](Run run) { return !all.add(run.range).empty(); });
    }
  }
}

bool Loans::order_after(Loan::Use use, Timeline& stream) {
  return use.stream == &stream || timeline_.make_wait(stream, use.epoch);
}

void Loans::quarantine(Loan& loan) {
  take_free(loan.bytes, [&](Arena& holder, Run run) {
    note_use(run.range, true);
    loan.quarantined.push_back({run.range, {&holder.timeline, run.epoch}});
  });
  return_to_first_home(loan);
}

void Loans::return_to_first_home(Loan& loan) {
  if (!loan.freed_lender) return;
  Loan::FreedLender& freed_lender = *loan.freed_lender;
  for (Loan::Quarantined& each : loan.quarantined) {
    Timeline& user = *each.last_use.stream;
    if (each.is_returned || !order_after(freed_lender.freed, user)) continue;
    each.is_returned = true;
    Address at = loan.bytes.begin;
    for (const Range home : freed_lender.homes) {
      const Range part = Range::of(at, home.size()).clip(each.range);
      if (!part.empty())
        return_to_first_home(freed_lender, Range::of(home.begin + (part.begin - at), part.size()), arenas_.of(user));
      at = at + home.size();
    }
  }
}

void Loans::return_to_first_home(Loan::FreedLender& freed_lender, Range home, Arena& arena) {
  const Range before = freed_lender.owed.run_at(home.begin).value_or(Run{}).range;
  freed_lender.owed.take(home);
  note_use(before, false);
  for (const Range rest : {Range{before.begin, home.begin}, Range{home.end, before.end}}) {
    if (!rest.empty()) note_use(rest, true);
  }
  arena.free.add(home, timeline_.now());
  quarantine_if_closed(Place{home});
}

void Loans::quarantine_if_closed(const Place& freed) {
  for (Loan& loan : loans_) {
    if (!loan.open && loan.touches(freed)) quarantine(loan);
  }
}

void Loans::take_free(Range range, const std::function<void(Arena&, Run)>& visit) {
  for (const auto& arena : arenas_) {
    for (const Run run : arena->free.take_all_in(range)) visit(*arena, run);
  }
}

void Loans::note_use(Range range, bool in_use) {
  pages_.note_use(range, in_use);
  usage_.in_use = in_use ? usage_.in_use + range.size() : usage_.in_use - range.size();
}

}  // namespace mmgp
