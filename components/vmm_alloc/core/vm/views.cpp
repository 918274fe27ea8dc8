#include "components/vmm_alloc/core/vm/views.h"

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

// Looking through this many views costs about as much as mapping a page or two.
constexpr std::size_t kMostViewsSearched = 512;

}  // namespace

View::View(Resources& resources, const Pages& pages, const std::vector<Range>& homes) {
  std::vector<std::pair<PageHandle, Bytes>> physical_pages;
  for (const Range home : homes) {
    pages.for_each_in(home, [&](Range page, const PhysicalPage* physical) {
      aliases_.push_back({page, nullptr});
      physical_pages.emplace_back(physical->handle(), physical->size());
    });
  }
  auto mappings = resources.map_side_by_side(physical_pages);
  range_ = {mappings.front()->range().begin, mappings.back()->range().end};
  for (std::size_t i = 0; i < mappings.size(); ++i) aliases_[i].mapping = std::move(mappings[i]);
  Address at = range_.begin;
  for (const Range home : homes) {
    spans_.push_back({home, at});
    at = at + home.size();
  }
}

// Home has no run of `size`, so a run here crosses a seam between two spans.
std::optional<Range> View::find_free(const FreeRuns& free, Bytes size) const {
  Bytes behind = 0;  // Free bytes just before the present span.
  for (const Span& span : spans_) {
    if (behind + (range_.end - span.alias) < size) break;
    if (behind > 0) {
      const auto first = free.run_at(span.home.begin);
      const Bytes ahead = first ? first->range.clip(span.home).size() : 0;
      if (behind + ahead >= size) return Range::of(span.alias - behind, size);
      if (ahead == span.home.size()) {
        behind += ahead;
        continue;
      }
    }
    const auto last = free.run_at(span.home.end - 1);
    behind = last ? last->range.clip(span.home).size() : 0;
  }
  return std::nullopt;
}

Place Views::stitch(const std::vector<Range>& pieces) {
  std::vector<Range> homes;
  Bytes size = 0;
  for (const Range piece : pieces) {
    homes.push_back(pages_.around(piece));
    size += piece.size();
  }
  auto owned = std::make_unique<View>(resources_, pages_, homes);
  View* view = owned.get();
  in_service_[view->range_.end] = std::move(owned);
  by_size_[{view->range_.size(), view->range_.end}] = view;
  mappings_in_service_ += view->aliases_.size();
  mappings_ += view->aliases_.size();
  return {Range::of(view->range_.begin + (pieces.front().begin - homes.front().begin), size), view};
}

std::optional<Place> Views::find_free(const FreeRuns& free, Bytes size) const {
  if (free.total() < size) return std::nullopt;
  auto at = by_size_.lower_bound({size, Address{}});
  for (std::size_t searched = 0; at != by_size_.end() && searched < kMostViewsSearched; ++at, ++searched) {
    if (const auto range = at->second->find_free(free, size)) return Place{*range, at->second};
  }
  return std::nullopt;
}

View* Views::covering(Range range) const {
  const auto at = in_service_.upper_bound(range.begin);
  return at != in_service_.end() && at->second->range_.contains(range) ? at->second.get() : nullptr;
}

void Views::block_added(View& view) {
  ++view.blocks_;
  view.last_use_ = ++clock_;
}

void Views::retire_down_to(std::size_t mappings) {
  std::vector<View*> idle;
  for (const auto& [end, view] : in_service_) {
    if (view->blocks_ == 0) idle.push_back(view.get());
  }
  std::sort(idle.begin(), idle.end(), [](View* one, View* other) { return one->last_use_ < other->last_use_; });
  for (View* view : idle) {
    if (mappings_in_service_ <= mappings) break;
    retire(*view);
  }
}

void Views::sweep() {
  bool asked = false;
  for (auto& view : retired_) {
    if (view->blocks_ > 0) continue;
    if (!timeline_.has_passed(view->used_until_) && !std::exchange(asked, true)) timeline_.catch_up();
    if (!timeline_.has_passed(view->used_until_)) continue;
    mappings_ -= view->aliases_.size();
    view.reset();
  }
  retired_.erase(std::remove(retired_.begin(), retired_.end(), nullptr), retired_.end());
}

void Views::forget_pages(const FreeRuns& homes) {
  const auto doomed = [&](const View::Alias& alias) { return homes.contains(alias.home); };
  for (auto at = in_service_.begin(); at != in_service_.end();) {
    View& view = *at++->second;
    if (std::any_of(view.aliases_.begin(), view.aliases_.end(), doomed)) retire(view);
  }
  for (const auto& view : retired_) {
    auto& aliases = view->aliases_;
    mappings_ -= aliases.size();
    aliases.erase(std::remove_if(aliases.begin(), aliases.end(), doomed), aliases.end());
    mappings_ += aliases.size();
  }
}

void Views::validate(const std::map<const View*, std::size_t>& blocks) const {
  std::size_t mappings = 0;
  std::size_t with_blocks = 0;
  const auto visit = [&](const View& view) {
    const auto found = blocks.find(&view);
    MMGP_CHECK(view.blocks_ == (found == blocks.end() ? 0 : found->second));
    for (const View::Alias& alias : view.aliases_) MMGP_CHECK(pages_.page_at(alias.home.begin) == alias.home);
    with_blocks += view.blocks_ > 0 ? 1 : 0;
    mappings += view.aliases_.size();
  };
  for (const auto& [end, view] : in_service_) visit(*view);
  MMGP_CHECK(mappings == mappings_in_service_ && by_size_.size() == in_service_.size());
  for (const auto& view : retired_) visit(*view);
  MMGP_CHECK(mappings == mappings_ && with_blocks == blocks.size());
}

void Views::retire(View& view) {
  mappings_in_service_ -= view.aliases_.size();
  by_size_.erase({view.range_.size(), view.range_.end});
  retired_.push_back(std::move(in_service_.extract(view.range_.end).mapped()));
}

}  // namespace mmgp
