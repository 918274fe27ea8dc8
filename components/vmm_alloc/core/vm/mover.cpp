#include "components/vmm_alloc/core/vm/mover.h"

#include <deque>

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

constexpr int kTriesToUndo = 3;
// A page is remapped while the next ones are copied. With a deep queue, the driver barely overlaps the two.
constexpr std::size_t kCopiesAhead = 2;

// Passes once the work that is queued on the default stream now has run.
class Milestone {
 public:
  explicit Milestone(const Resources& resources) : driver_(resources.driver()), device_(resources.device()) {
    check(driver_, driver_.create_event(device_, &event_), "create an event");
    const Status status = driver_.record_event(device_, event_, kDefaultStream);
    if (status != Status::kOk) driver_.destroy_event(device_, event_);
    check(driver_, status, "record an event");
  }
  ~Milestone() { driver_.destroy_event(device_, event_); }
  Milestone(const Milestone&) = delete;
  Milestone& operator=(const Milestone&) = delete;

  void wait() const { check(driver_, driver_.finish_event(device_, event_), "wait for a copy"); }

 private:
  Driver& driver_;
  const int device_;
  EventHandle event_{};
};

}  // namespace

// Unless it is kept, it waits for the copies and points every mapping back. The pages' own records change only after
// it.
class Mover::Remapping {
 public:
  explicit Remapping(Mover& mover) : mover_(mover) {}
  ~Remapping() {
    if (kept_) return;
    insist([&] { mover_.finish(); });
    for (const auto& undone : done_) insist([&] { undone.first->point_to(undone.second); });
  }
  Remapping(const Remapping&) = delete;
  Remapping& operator=(const Remapping&) = delete;

  void point(Pages::Entry& entry, const PhysicalPage* to) {
    const auto one = [&](Mapping& mapping) {
      done_.emplace_back(&mapping, entry.page->physical);
      mapping.point_to(to);
    };
    one(entry.page->mapping);
    for (auto [at, end] = mover_.aliases_.equal_range(entry.home.begin); at != end; ++at) one(*at->second);
  }
  void keep() { kept_ = true; }

 private:
  template <class Step>
  static void insist(Step step) {
    for (int left = kTriesToUndo; left > 0; --left) {
      try {
        return step();
      } catch (const DriverError&) {  // NOLINT(bugprone-empty-catch): the first failure is on its way to the caller.
      }
    }
  }

  Mover& mover_;
  std::vector<std::pair<Mapping*, const PhysicalPage*>> done_;
  bool kept_ = false;
};

Mover::Mover(Resources& resources, Pages& pages, Views& views) : resources_(resources), pages_(pages) {
  views.for_each_alias([&](Range home, Mapping& mapping) { aliases_.emplace(home.begin, &mapping); });
}

void Mover::sleep(bool keep) {
  const std::vector<Pages::Entry*> entries = pages_.outside_spill();
  std::vector<std::unique_ptr<HostBackup>> fresh(entries.size());
  std::vector<const HostBackup*> standbys;
  Bytes missing = 0;
  for (const Pages::Entry* entry : entries) missing += keep && !entry->page->backup ? entry->home.size() : 0;
  if (missing > 0) resources_.ram().require(resources_.driver(), missing);
  for (std::size_t i = 0; keep && i < entries.size(); ++i) {
    if (!entries[i]->page->backup) fresh[i] = std::make_unique<HostBackup>(resources_, entries[i]->home.size());
    standbys.push_back(fresh[i] ? fresh[i].get() : entries[i]->page->backup.get());
  }

  std::deque<Milestone> copied;
  Remapping remapping(*this);
  const auto queue = [&](std::size_t i) {
    if (!keep || i >= entries.size()) return;
    copy(standbys[i]->address(), entries[i]->home.begin, entries[i]->home.size());
    copied.emplace_back(resources_);
  };
  for (std::size_t i = 0; i < kCopiesAhead; ++i) queue(i);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (keep) {
      copied.front().wait();
      copied.pop_front();
    }
    queue(i + kCopiesAhead);
    remapping.point(*entries[i], keep ? standbys[i]->page() : nullptr);
  }
  remapping.keep();

  for (std::size_t i = 0; i < entries.size(); ++i) {
    Pages::Page& page = *entries[i]->page;
    if (fresh[i] || !keep) page.backup = std::move(fresh[i]);
    page.physical = keep ? page.backup->page() : nullptr;
    page.own.reset();
  }
  pages_.set_asleep(true);
}

void Mover::wake() {
  const std::vector<Pages::Entry*> entries = pages_.outside_spill();
  std::vector<std::unique_ptr<PhysicalPage>> fresh;
  fresh.reserve(entries.size());
  for (const Pages::Entry* entry : entries)
    fresh.push_back(std::make_unique<PhysicalPage>(resources_, entry->home.size()));

  Remapping remapping(*this);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    remapping.point(*entries[i], fresh[i].get());
    if (const auto& backup = entries[i]->page->backup)
      copy(entries[i]->home.begin, backup->address(), entries[i]->home.size());
  }
  finish();
  remapping.keep();

  for (std::size_t i = 0; i < entries.size(); ++i) entries[i]->page->adopt(std::move(fresh[i]));
  pages_.set_asleep(false);
}

void Mover::unspill(Range page) {
  Pages::Entry& entry = pages_.entries_[pages_.index_at(page.begin)];
  auto fresh = std::make_unique<PhysicalPage>(resources_, page.size());
  {
    AddressSpace& space = resources_.view_space();
    const Mapping source(resources_, space, space.find_gap(page.size()), *entry.page->physical);
    resources_.grant_access(source.range());
    Remapping remapping(*this);
    remapping.point(entry, fresh.get());
    copy(page.begin, source.range().begin, page.size());
    finish();
    remapping.keep();
  }
  entry.page->adopt(std::move(fresh));
  pages_.note_unspilled(entry);
}

void Mover::copy(Address to, Address from, Bytes size) {
  const int device = resources_.device();
  check(resources_.driver(), resources_.driver().copy(device, to, device, from, size, kDefaultStream), "copy a page");
}

void Mover::finish() {
  check(resources_.driver(), resources_.driver().synchronize(resources_.device()), "wait for the device");
}

}  // namespace mmgp
