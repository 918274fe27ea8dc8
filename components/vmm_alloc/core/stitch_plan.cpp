#include "components/vmm_alloc/core/stitch_plan.h"

#include <tuple>

#include "components/vmm_alloc/core/errors.h"

namespace mmgp {
namespace {

// Once there are enough whole pages, the search for better ones stops at this many runs.
constexpr std::size_t kRunsCompared = 64;

struct WholePages {
  Range range;
  Bytes mean_page;
};

// The free runs, cut at page boundaries.
struct Material {
  std::vector<WholePages> wholes;
  Bytes whole_bytes = 0;
  Range head;                // The largest end of a partly used page.
  std::vector<Range> tails;  // Starts of other partly used pages, smallest first.

  Bytes largest_tail() const { return tails.empty() ? 0 : tails.back().size(); }
};

Material gather(const FreeRuns& free, const Pages& pages, Bytes size) {
  Material found;
  std::size_t seen = 0;
  std::size_t crumbs = 0;
  free.largest_first([&](Run run) {
    const Range whole = pages.inside(run.range);
    if (whole.begin <= whole.end) {  // Otherwise it touches no boundary.
      const Range head{run.range.begin, whole.begin};
      if (head.size() > found.head.size()) found.head = head;
      if (whole.end < run.range.end) found.tails.push_back({whole.end, run.range.end});
    }
    if (!whole.empty()) {
      found.wholes.push_back({whole, whole.size() / pages.count_in(whole)});
      found.whole_bytes += whole.size();
    }
    if (++seen >= kRunsCompared && found.whole_bytes >= size) return false;
    // Crumbs are counted apart, so that new pages cannot push a run that an earlier plan counted on out of sight.
    return run.range.size() >= pages.granule() / 2 || ++crumbs < kRunsCompared;
  });
  if (!found.head.empty()) {
    const Address page = pages.page_at(found.head.begin).begin;
    const auto in_that_page = [&](Range tail) { return tail.begin == page; };
    found.tails.erase(std::remove_if(found.tails.begin(), found.tails.end(), in_that_page), found.tails.end());
  }
  std::sort(found.tails.begin(), found.tails.end(), [](Range one, Range other) {
    return std::pair(one.size(), one.begin) < std::pair(other.size(), other.begin);
  });
  // The driver charges by the page, so the largest pages come first.
  std::sort(found.wholes.begin(), found.wholes.end(), [](const WholePages& one, const WholePages& other) {
    return std::tuple(other.mean_page, other.range.size(), one.range.begin) <
           std::tuple(one.mean_page, one.range.size(), other.range.begin);
  });
  return found;
}

}  // namespace

StitchPlan plan_stitch(const FreeRuns& free, const Pages& pages, Bytes size) {
  const Material material = gather(free, pages, size);
  const Bytes tail = material.largest_tail();
  StitchPlan plan;
  plan.missing = excess(size, material.head.size() + material.whole_bytes + tail);
  if (plan.missing > 0) return plan;

  Bytes left = size;
  const auto use = [&](Address begin, Bytes bytes) {
    if (bytes > 0) plan.pieces.push_back(Range::of(begin, bytes));
    left -= bytes;
  };
  use(material.head.begin, std::min(left, material.head.size()));
  for (const auto& [range, mean_page] : material.wholes) {
    if (left <= tail) break;
    if (range.size() <= left) {
      use(range.begin, range.size());
      continue;
    }
    // A page that is partly used already makes a better end than one more that would be.
    const Bytes in_whole_pages = pages.page_at(range.begin + left).begin - range.begin;
    use(range.begin, left - in_whole_pages <= tail ? in_whole_pages : left);
    break;
  }
  if (left > 0) {
    const auto fit = std::partition_point(material.tails.begin(), material.tails.end(),
                                          [&](Range each) { return each.size() < left; });
    MMGP_CHECK(fit != material.tails.end());
    use(fit->begin, left);
  }
  return plan;
}

}  // namespace mmgp
