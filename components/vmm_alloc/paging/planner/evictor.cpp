#include "components/vmm_alloc/paging/planner/evictor.h"

#include <cmath>

namespace mmgp::paging {
namespace {

constexpr int kVictimsCompared = 48;
constexpr Tick kFarthestCompared = 1 << 16;
// A victim's worth is the ticks until it is needed, times these for one that has not been saved, or not wholly.
constexpr double kWorthUnsaved = 0.15;
constexpr double kWorthHalfSaved = 0.5;
constexpr double kWorthBySurplus = 0.25;  // This is the power of the share of its bytes that is wanted.
constexpr Bytes kLeastSurplusThatCounts = 8 * MiB;
constexpr Bytes kLargestVictimBeyondAllowance = 256 * MiB;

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
  std::vector<Storage*> too_large;  // These would need much more RAM, and so come last.
  for (Bytes found = 0; found < bytes;) {
    Storage* victim = best_victim(bytes - found, terms);
    if (victim) {
      victim->passed_over_in = search_;
      if (!victim->twin && victim->size > kLargestVictimBeyondAllowance && !supply_.is_within_allowance(victim->size)) {
        too_large.insert(too_large.begin(), victim);
        continue;
      }
    } else if (too_large.empty()) {
      break;
    } else {
      victim = too_large.back();
      too_large.pop_back();
    }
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
    score *= !each.twin ? kWorthUnsaved : wait > 0 ? kWorthHalfSaved : 1;
    if (each.size > wanted)
      score *= std::pow(static_cast<double>(wanted + kLeastSurplusThatCounts) /
                            static_cast<double>(each.size + kLeastSurplusThatCounts),
                        kWorthBySurplus);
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
