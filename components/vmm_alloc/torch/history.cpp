#include "components/vmm_alloc/torch/history.h"

#include <array>

namespace mmgp::binding {
namespace {

using Entry = torch_api::TraceEntry;

// The actions are in the order of mmgp_change_kind. NCCL registers what SEGMENT_ALLOC announces, and mishandles memory
// of several pages, so only whole segments are announced that way.
constexpr std::array kActions{Entry::ALLOC,        Entry::FREE_REQUESTED, Entry::FREE_COMPLETED, Entry::SEGMENT_ALLOC,
                              Entry::SEGMENT_FREE, Entry::SEGMENT_MAP,    Entry::SEGMENT_UNMAP};

template <class Item>
void push_bounded(std::deque<Item>& items, Item item, std::size_t most) {
  items.push_back(std::move(item));
  while (items.size() > most) items.pop_front();
}

}  // namespace

// The labels are never destroyed, because tensors are still freed while a thread ends.
History::Labels& History::labels() {
  static thread_local auto* const labels = new Labels;
  return *labels;
}

const History::Call*& History::Call::current() {
  static thread_local const Call* call = nullptr;
  return call;
}

void History::Call::begin(History& history) {
  if (const auto recorder = history.recorder_.load()) context_ = recorder();
  outer_ = std::exchange(current(), this);
  begun_ = true;
}

void History::configure(bool enabled, torch_api::CreateContextFn recorder, std::size_t most_entries, When when,
                        bool clear, const std::vector<std::string>& skipped) {
  std::bitset<32> actions;
  for (const std::string& name : skipped) actions.set(action_named(name));
  if (enabled) observe();
  const Lock lock(mutex_);
  if (enabled && !clock_) clock_ = std::make_unique<c10::ApproximateClockToUnixTimeConverter>();
  skipped_ = actions;
  most_entries_ = std::max<std::size_t>(most_entries, 1);
  recorder_ = recorder;
  when_ = enabled ? when : When::NEVER;
  enabled_ = enabled;
  if (clear || !enabled) {
    entries_.clear();
    annotations_.clear();
  }
}

void History::add_tracker(torch_api::AllocatorTraceTracker tracker) {
  observe();
  const Lock lock(mutex_);
  auto all = trackers_ ? *trackers_ : std::vector<torch_api::AllocatorTraceTracker>{};
  all.push_back(std::move(tracker));
  trackers_ = std::make_shared<const decltype(all)>(std::move(all));
}

void History::note(Action action, std::uint64_t address, std::size_t size, mmgp_stream stream, mmgp_pool pool) {
  Context context = Call::current() ? Call::current()->context_ : nullptr;
  Lock lock(mutex_);
  if (action == Entry::ALLOC && context) contexts_[address] = context;
  if (action == Entry::FREE_REQUESTED || action == Entry::FREE_COMPLETED) {
    if (const auto found = contexts_.find(address); found != contexts_.end()) {
      if (!context || when_ < When::ALL) context = found->second;
      if (action == Entry::FREE_COMPLETED) contexts_.erase(found);
    }
  }
  const auto trackers = trackers_;
  if (!enabled_ && !trackers) return;
  const Labels& labelled = labels();
  const Entry entry =
      trace_entry(action, static_cast<c10::DeviceIndex>(stream.device), address, size, stream_at(stream.handle),
                  to_torch(pool), when_ >= When::ALLOC ? context : nullptr,
                  labelled.compile_contexts.empty() ? "N/A" : labelled.compile_contexts.back(), labelled.metadata);
  if (enabled_ && !skipped_[action]) push_bounded(entries_[stream.device], entry, most_entries_);
  lock.unlock();
  if (!trackers) return;
  for (const auto& tracker : *trackers) tracker(entry);
}

void History::annotate(const std::vector<std::pair<std::string, std::string>>& metadata) {
  if (!enabled_) return;
  Annotation entry(current_device(), c10::getApproximateTime());
  for (const auto& [name, value] : metadata) entry.recordUserMetadata(name, value);
  const Lock lock(mutex_);
  push_bounded(annotations_, std::move(entry), most_entries_);
}

History::Context History::context_of(std::uint64_t address) {
  const Lock lock(mutex_);
  const auto found = contexts_.find(address);
  return found == contexts_.end() ? nullptr : found->second;
}

void History::copy_to(torch_api::SnapshotInfo& snapshot, int devices, bool with_traces) {
  if (!with_traces) return;
  snapshot.device_traces.resize(static_cast<std::size_t>(devices));
  const Lock lock(mutex_);
  if (!clock_) return;
  const auto to_nanoseconds = clock_->makeConverter();
  const auto copy = [&](const auto& from, auto& to) {
    to.assign(from.begin(), from.end());
    for (auto& entry : to) entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
  };
  for (const auto& [device, entries] : entries_)
    copy(entries, snapshot.device_traces.at(static_cast<std::size_t>(device)));
  copy(annotations_, snapshot.external_annotations);
}

// The core is in the middle of a change, so a tracker's exception must not reach it.
void History::observe() {
  const auto observer = [](void* self, const mmgp_change* change) {
    try {
      static_cast<History*>(self)->note(kActions.at(change->kind), change->address, change->size, change->stream,
                                        change->pool);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "mmgp: a trace tracker failed: %s\n", error.what());
    }
  };
  check(mmgp_set_observer(core_, observer, this));
}

}  // namespace mmgp::binding
