#include "components/vmm_alloc/ledger/trace.h"

namespace mmgp {

void Trace::note(const Change& change) noexcept {
  const Lock lock(mutex_);
  is_cut_ = is_cut_ || lines_.size() >= capacity_;
  if (is_cut_) return;
  const std::size_t whole_lines = lines_.size();
  try {
    write(change);
  } catch (const std::bad_alloc&) {
    lines_.resize(whole_lines);
    is_cut_ = true;
  }
}

std::string Trace::take() {
  const Lock lock(mutex_);
  if (is_cut_ && !cut_is_told_) lines_ += "cut\n";
  cut_is_told_ = is_cut_;
  return std::exchange(lines_, {});
}

// A block's address is its ID.
void Trace::write(const Change& change) {
  const std::uint64_t id = raw(change.address);
  if (change.kind == Change::Kind::kAllocated) {
    const std::uint64_t stream = number_of(change.stream);
    change.pool.is_private() ? add_line('a', {id, change.size, stream, number_of(change.pool)})
                             : add_line('a', {id, change.size, stream});
  } else if (change.kind == Change::Kind::kFreeRequested) {
    add_line('f', {id});
  } else if (change.kind == Change::Kind::kStreamRecorded) {
    add_line('r', {id, number_of(change.stream)});
  } else if (change.kind == Change::Kind::kPoolReleased) {
    add_line('p', {number_of(change.pool)});
  }
}

void Trace::add_line(char kind, std::initializer_list<std::uint64_t> numbers) {
  lines_ += kind;
  for (const std::uint64_t number : numbers) (lines_ += ' ') += std::to_string(number);
  lines_ += '\n';
}

std::uint64_t Trace::number_of(StreamRef stream) {
  const auto [entry, is_new] = streams_.try_emplace({stream.device, stream.handle}, streams_.size());
  if (is_new) add_line('s', {entry->second, static_cast<std::uint64_t>(stream.device)});
  return entry->second;
}

std::uint64_t Trace::number_of(PoolId pool) { return pools_.try_emplace(pool, pools_.size() + 1).first->second; }

}  // namespace mmgp
