#include "components/vmm_alloc/ledger/trace.h"

namespace mmgp {

template <class Write>
void Trace::append(Write write) noexcept {
  const Lock lock(mutex_);
  is_cut_ = is_cut_ || lines_.size() >= capacity_;
  if (is_cut_) return;
  const std::size_t whole_lines = lines_.size();
  try {
    write();
  } catch (const std::bad_alloc&) {
    lines_.resize(whole_lines);
    is_cut_ = true;
  }
}

void Trace::note(const Change& change) noexcept {
  append([&]() MMGP_UNCHECKED_LOCKS { write(change); });  // `append` holds the lock.
}

void Trace::note(char kind, Address block, std::initializer_list<std::uint64_t> numbers) noexcept {
  append([&]() MMGP_UNCHECKED_LOCKS { add_line(kind, numbers, id_at(block)); });  // `append` holds the lock.
}

std::string Trace::take() {
  const Lock lock(mutex_);
  if (is_cut_ && !cut_is_told_) lines_ += "cut\n";
  cut_is_told_ = is_cut_;
  return std::exchange(lines_, {});
}

void Trace::write(const Change& change) {
  std::uint64_t id = id_at(change.address);
  if (change.alias != Address{}) {
    if (change.kind == Change::Kind::kAllocated) rename(change.alias, change.address);
    if (change.kind == Change::Kind::kFreeRequested) rename(change.address, change.alias);
  } else if (change.kind == Change::Kind::kAllocated) {
    if (taken_ids_.count(id) > 0) id = last_odd_id_ += 2;
    if (id != raw(change.address)) taken_ids_.insert(other_ids_[change.address] = id);
    const std::uint64_t stream = number_of(change.stream);
    change.pool.is_private() ? add_line('a', {id, change.size, stream, number_of(change.pool)})
                             : add_line('a', {id, change.size, stream});
  } else if (change.kind == Change::Kind::kFreeRequested || change.kind == Change::Kind::kFreedWhilePagedOut) {
    add_line('f', {id});
    other_ids_.erase(change.address);
    taken_ids_.erase(id);
  } else if (change.kind == Change::Kind::kStreamRecorded) {
    add_line('r', {id, number_of(change.stream)});
  } else if (change.kind == Change::Kind::kPoolReleased) {
    add_line('p', {number_of(change.pool)});
  }
}

std::uint64_t Trace::id_at(Address address) const {
  const auto found = other_ids_.find(address);
  return found == other_ids_.end() ? raw(address) : found->second;
}

void Trace::rename(Address from, Address to) {
  const std::uint64_t id = id_at(from);
  other_ids_.erase(from);
  taken_ids_.insert(other_ids_[to] = id);
}

void Trace::add_line(char kind, std::initializer_list<std::uint64_t> numbers, std::uint64_t id) {
  lines_ += kind;
  if (id != 0) (lines_ += ' ') += std::to_string(id);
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
