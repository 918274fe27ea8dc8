#include "components/vmm_alloc/paging/planner/evictor.h"

#include <cmath>

#include "components/base/tune.h"

namespace mmgp::paging {
namespace {

constexpr int kVictimsCompared = 48;
constexpr Tick kFarthestCompared = 1 << 16;

}  // namespace

Bytes Evictor::evictable(Tick after, Bytes enough) const {
  if (!is_enabled_) return 0;
  if (after == 0) return agenda_.bytes_in_vram();
  Bytes total = 0;
  const Queue& all = agenda_.in_vram();
  for (auto at = all.rbegin(); at != all.rend() && (*at)->next.due > after && total < enough; ++at)
    total += (*at)->size;
  return total;
}

void Evictor::prepare(Bytes bytes, Terms terms) { choose_and_save(bytes, terms); }

Bytes Evictor::evict(Bytes bytes, Terms terms) {
  Bytes freed = 0;
  for (const auto& victim : choose_and_save(bytes, terms)) freed += drop(*victim) ? victim->size : 0;
  return freed;
}

std::vector<std::shared_ptr<Storage>> Evictor::choose_and_save(Bytes bytes, Terms terms) {
  std::vector<std::shared_ptr<Storage>> chosen;
  if (!is_enabled_ || bytes == 0 || !registry_.framework().sees_operators()) return chosen;
  ++search_;
  for (Bytes found = 0; found < bytes;) {
    Storage* victim = best_victim(bytes - found, terms);
    if (!victim) break;
    victim->passed_over_in = search_;
    if (!victim->twin && !supply_.save(*victim, true)) {
      terms.longest_wait = std::numeric_limits<double>::max();  // Only those that have a twin are left.
      continue;
    }
    victim->is_chosen = true;
    found += victim->size;
    chosen.push_back(victim->shared_from_this());
  }
  for (const auto& victim : chosen) victim->is_chosen = false;
  return chosen;
}

// The best victim is needed last, and costs the job the shortest wait.
Storage* Evictor::best_victim(Bytes wanted, Terms terms) const {
  Storage* best = nullptr;
  double best_score = 0;
  int compared = 0;
  const Queue& all = agenda_.in_vram();
  for (auto at = all.rbegin(); at != all.rend() && (*at)->next.due > terms.after && compared < kVictimsCompared; ++at) {
    Storage& each = **at;
    const double wait = each.copy.done_at - bus_.clock();
    if (each.passed_over_in == search_ || (terms.longest_wait && (!each.twin || wait > *terms.longest_wait))) continue;
    ++compared;
    double score = static_cast<double>(std::min(excess(each.next.due, predictor_.now()), kFarthestCompared) + 1);
    score *= !each.twin ? TUNE(DIRTY, 0.25) : wait > 0 ? TUNE(SAVING, 0.5) : 1;
    if (each.size > wanted)
      score *=
          std::pow(static_cast<double>(wanted + 8 * MiB) / static_cast<double>(each.size + 8 * MiB), TUNE(OVER, 0.25));
    if (score > best_score) std::tie(best, best_score) = std::pair(&each, score);
  }
  return best;
}

bool Evictor::drop(Storage& storage) {
  if (storage.is_dead || !registry_.retain(storage) || storage.queue != &agenda_.in_vram()) return false;
  const bool has_left = moves_.drop(storage);
  agenda_.update(storage);
  return has_left;
}

}  // namespace mmgp::paging
