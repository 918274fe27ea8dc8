#include "components/vmm_alloc/core/vm/neighbours.h"

namespace mmgp {
namespace {

constexpr unsigned kLongestPause = 255;

}  // namespace

bool Neighbours::ask_for(Bytes size, bool is_routine) {
  if (size > resources_.total() || (is_routine && skipped_++ < pause_)) return false;
  const Bytes before = budget_.left_as_last_seen();
  if (before >= budget_.left_by_limit()) return false;
  const Bytes wanted = round_up(std::min(size, budget_.left_by_limit()), resources_.granule()) + budget_.headroom();
  Address address{};
  if (resources_.driver().allocate_plain(resources_.device(), wanted, &address) == Status::kOk) {
    resources_.free_plain(Range::of(address, wanted), false);
  }
  const bool has_gained = budget_.left() > before;
  pause_ = has_gained ? 0 : std::min(2 * pause_ + 1, kLongestPause);
  skipped_ = 0;
  return has_gained;
}

}  // namespace mmgp
