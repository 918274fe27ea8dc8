// Views: pages from anywhere, mapped side by side at a second address, and kept for reuse.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "components/vmm_alloc/core/streams/device_timeline.h"
#include "components/vmm_alloc/core/vm/pages.h"

namespace mmgp {

class View {
 public:
  // Each of `homes` is made of whole pages, and no page occurs twice.
  View(Resources& resources, const Pages& pages, const std::vector<Range>& homes);

  // Calls `visit` with the home ranges behind `part` of this view, in order.
  template <class Visit>
  void for_each_home(Range part, Visit visit) const {
    for (const Span& span : spans_) {
      const Range here = Range::of(span.alias, span.home.size()).clip(part);
      if (!here.empty()) visit(Range::of(span.home.begin + (here.begin - span.alias), here.size()));
    }
  }

  // The view's addresses must stay mapped until this epoch of the device has passed.
  void used_until(Epoch epoch) { used_until_ = epoch; }

 private:
  friend class Views;

  struct Span {
    Range home;
    Address alias;
  };
  struct Alias {
    Range home;
    std::unique_ptr<Mapping> mapping;
  };

  std::optional<Range> find_free(const FreeRuns& free, Bytes size) const;

  Range range_;
  std::vector<Span> spans_;
  std::vector<Alias> aliases_;
  Epoch used_until_ = 0;
  std::size_t blocks_ = 0;
  std::uint64_t last_use_ = 0;
};

// Where a block lies: at home if there is no view.
struct Place {
  Range range;
  View* view = nullptr;

  template <class Visit>
  void for_each_home(Visit visit) const {
    if (view) {
      view->for_each_home(range, visit);
    } else {
      visit(range);
    }
  }
  // Calls `visit(home, physical)` for each page that it touches, and returns how far into the first one it starts.
  template <class Visit>
  Bytes for_each_page(const Pages& pages, Visit visit) const {
    std::optional<Bytes> lead;
    for_each_home([&](Range home) {
      if (!lead) lead = home.begin - pages.page_at(home.begin).begin;
      pages.for_each_in(home, visit);
    });
    return lead.value_or(0);
  }
};

class Views {
 public:
  Views(Resources& resources, DeviceTimeline& timeline, const Pages& pages)
      : resources_(resources), timeline_(timeline), pages_(pages) {}

  // Makes a view in which these home ranges follow each other, and returns their place in it. Only the first may start,
  // and only the last may end, inside a page.
  Place stitch(const std::vector<Range>& pieces);
  // Finds a run of `size` free bytes in a view that exists. There must be no such run at the home addresses.
  std::optional<Place> find_free(const FreeRuns& free, Bytes size) const;
  // The view in service that holds all of `range`, or null.
  View* covering(Range range) const;

  void block_added(View& view);
  static void block_removed(View& view) { --view.blocks_; }

  // Retires the least recently used views without blocks, down to this many mappings in service.
  void retire_down_to(std::size_t mappings);
  // Unmaps the retired views that nothing uses any more, and asks for the event that the others wait for.
  void sweep();
  // Unmaps every alias of these pages, on which no work is queued. That retires their views.
  void forget_pages(const FreeRuns& homes);

  // Calls `visit(home, mapping)` for each page of each view.
  template <class Visit>
  void for_each_alias(Visit visit) {
    const auto all_of = [&](const View& view) {
      for (const View::Alias& alias : view.aliases_) visit(alias.home, *alias.mapping);
    };
    for (const auto& [end, view] : in_service_) all_of(*view);
    for (const auto& view : retired_) all_of(*view);
  }

  std::size_t count() const { return in_service_.size() + retired_.size(); }
  std::size_t retired() const { return retired_.size(); }
  std::size_t mappings_in_service() const { return mappings_in_service_; }
  std::size_t mappings() const { return mappings_; }
  void validate(const std::map<const View*, std::size_t>& blocks) const;

 private:
  void retire(View& view);

  Resources& resources_;
  DeviceTimeline& timeline_;
  const Pages& pages_;
  std::map<Address, std::unique_ptr<View>> in_service_;  // These are keyed by their ends.
  std::map<std::pair<Bytes, Address>, View*> by_size_;   // The views in service, keyed by size.
  // These serve no new block, and go once they have none and their users have passed.
  std::vector<std::unique_ptr<View>> retired_;
  std::uint64_t clock_ = 0;
  std::size_t mappings_in_service_ = 0;
  std::size_t mappings_ = 0;
};

}  // namespace mmgp
