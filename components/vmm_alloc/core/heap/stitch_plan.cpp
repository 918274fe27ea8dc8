#include "components/vmm_alloc/core/heap/stitch_plan.h"

#include <array>
#include <tuple>

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

// Once there are enough whole pages, the search for better ones stops at this many runs.
constexpr std::size_t kRunsCompared = 64;
constexpr std::size_t kMostRunsScanned = 128;

struct WholePages {
  Range range;
  Bytes mean_page;
};

// The free runs, cut at page boundaries.
struct Material {
  std::vector<WholePages> wholes;
  Bytes whole_bytes = 0;
  Range head;                // The end of a partly used page.
  std::vector<Range> tails;  // Starts of other partly used pages, smallest first.

  Bytes largest_tail() const { return tails.empty() ? 0 : tails.back().size(); }
};

// A page can give a view its head or its tail, not both. Taking the best pair, whatever the order of the runs, means
// that a plan's `missing` is enough once it has been added.
void choose_head(Material& material, const std::array<Range, 2>& largest_heads, const Pages& pages) {
  auto& tails = material.tails;
  const auto same_page = [&](Range head, Range tail) { return pages.page_at(tail.begin).end == head.end; };
  Bytes most = material.largest_tail();
  for (const Range head : largest_heads) {
    const auto tail = std::find_if(tails.rbegin(), tails.rend(), [&](Range each) { return !same_page(head, each); });
    const Bytes sum = head.size() + (tail == tails.rend() ? 0 : tail->size());
    if (sum <= most) continue;
    most = sum;
    material.head = head;
  }
  const auto clashes = [&](Range tail) { return same_page(material.head, tail); };
  tails.erase(std::remove_if(tails.begin(), tails.end(), clashes), tails.end());
}

Material gather(const FreeRuns& free, const Pages& pages, Bytes size, bool with_head, RunIndex* index) {
  Material found;
  std::array<Range, 2> heads{};
  const auto add = [&](Range run) {
    const RunParts parts(run, pages);
    if (parts.head.size() > heads[1].size()) heads[1] = parts.head;
    if (heads[1].size() > heads[0].size()) std::swap(heads[0], heads[1]);
    if (!parts.tail.empty()) found.tails.push_back(parts.tail);
    if (parts.whole.empty()) return;
    found.wholes.push_back({parts.whole, parts.whole.size() / pages.count_in(parts.whole)});
    found.whole_bytes += parts.whole.size();
  };
  if (index && free.count() > kMostRunsScanned) {
    for (const Range run : index->best(free, pages, size)) add(run);
  } else {
    std::size_t seen = 0;
    free.largest_first([&](Run run) {
      add(run.range);
      return ++seen < kRunsCompared || found.whole_bytes < size;
    });
  }
  std::sort(found.tails.begin(), found.tails.end(), [](Range one, Range other) {
    return std::pair(one.size(), one.begin) < std::pair(other.size(), other.begin);
  });
  if (with_head) choose_head(found, heads, pages);
  // The driver charges by the page, so the largest pages come first.
  std::sort(found.wholes.begin(), found.wholes.end(), [](const WholePages& one, const WholePages& other) {
    return std::tuple(other.mean_page, other.range.size(), one.range.begin) <
           std::tuple(one.mean_page, one.range.size(), other.range.begin);
  });
  return found;
}

}  // namespace

StitchPlan plan_stitch(const FreeRuns& free, const Pages& pages, Bytes size, bool with_head, RunIndex* index) {
  const Material material = gather(free, pages, size, with_head, index);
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
    if (range.size() <= left - tail) {
      use(range.begin, range.size());
      continue;
    }
    // A page that is partly used already makes a better end than one more that would be. What the block leaves of it
    // touches no boundary, and serves no other view, so the block takes as much of it as it can.
    use(range.begin, std::min(left, pages.page_at(range.begin + (left - tail - 1)).end - range.begin));
  }
  if (left > 0) {
    const auto fit = std::partition_point(material.tails.begin(), material.tails.end(),
                                          [&](Range each) { return each.size() < left; });
    MMGP_CHECK(fit != material.tails.end());
    use(fit->begin, left);
  }
  return plan;
}

std::vector<Range> plan_lead(const FreeRuns& free, const Pages& pages, Bytes most, RunIndex* index) {
  const Material material = gather(free, pages, most, true, index);
  std::vector<Range> pieces;
  const auto use = [&](Range range) {
    if (!range.empty()) pieces.push_back(range);
    most -= range.size();
  };
  use({material.head.end - std::min(most, material.head.size()), material.head.end});
  for (const auto& [range, mean_page] : material.wholes) {
    use(range.size() <= most ? range : Range{range.begin, pages.page_at(range.begin + most).begin});
  }
  return pieces;
}

}  // namespace mmgp
