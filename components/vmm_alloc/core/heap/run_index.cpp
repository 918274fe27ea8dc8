#include "components/vmm_alloc/core/heap/run_index.h"

namespace mmgp {
namespace {

constexpr std::size_t kFewestOfEachKind = 8;
constexpr std::array kParts{&RunParts::whole, &RunParts::head, &RunParts::tail};

}  // namespace

RunParts::RunParts(Range run, const Pages& pages) {
  const Range inside = pages.inside(run);
  if (inside.begin > inside.end) return;
  head = {run.begin, inside.begin};
  whole = inside;
  tail = {inside.end, run.end};
}

std::vector<Range> RunIndex::best(const FreeRuns& free, const Pages& pages, Bytes size) {
  catch_up(free, pages);
  std::vector<Range> runs;
  for (std::size_t kind = 0; kind < kParts.size(); ++kind) {
    std::set<Entry>& entries = by_part_[kind];
    Bytes missing = kParts[kind] == &RunParts::whole ? size : 0;
    std::size_t taken = 0;
    for (auto at = entries.end(); at != entries.begin() && (missing > 0 || taken < kFewestOfEachKind);) {
      const auto [bytes, begin, end] = *--at;
      const Range run{begin, end};
      const bool is_same = free.run_at(begin).value_or(Run{}).range == run;
      if (!is_same || (RunParts(run, pages).*kParts[kind]).size() != bytes) {
        at = entries.erase(at);
        continue;
      }
      runs.push_back(run);
      missing = excess(missing, bytes);
      ++taken;
    }
  }
  std::sort(runs.begin(), runs.end(), [](Range one, Range other) { return one.begin < other.begin; });
  runs.erase(std::unique(runs.begin(), runs.end()), runs.end());
  return runs;
}

void RunIndex::catch_up(const FreeRuns& free, const Pages& pages) {
  const auto is_bloated = [&](const auto& entries) { return entries.size() > 4 * free.count(); };
  const auto add = [&](Range run) {
    const RunParts parts(run, pages);
    for (std::size_t kind = 0; kind < kParts.size(); ++kind) {
      if (const Range part = parts.*kParts[kind]; !part.empty())
        by_part_[kind].emplace(part.size(), run.begin, run.end);
    }
  };
  const auto changed = free.take_journal();
  if (changed && std::none_of(by_part_.begin(), by_part_.end(), is_bloated)) {
    for (const Range run : *changed) {
      if (free.contains(run)) add(run);
    }
    return;
  }
  by_part_ = {};
  free.largest_first([&](Run run) { return add(run.range), true; });
}

}  // namespace mmgp
