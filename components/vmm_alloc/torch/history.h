// PyTorch's memory history: the latest changes with their stacks, and the trackers that want each change.
#pragma once

#include <atomic>
#include <bitset>
#include <deque>
#include <map>
#include <unordered_map>

#include "components/base/mutex.h"
#include "components/vmm_alloc/torch/translate.h"

namespace mmgp::binding {

class History {
 public:
  using Context = std::shared_ptr<c10::GatheredContext>;
  using Action = torch_api::TraceEntry::Action;
  using When = torch_api::RecordContext;

  // What each thread adds to its entries.
  struct Labels {
    std::vector<std::string> compile_contexts;
    std::string metadata;
  };
  static Labels& labels();

  // The stack of one call into the allocator. Gathering it may take the GIL, so that happens before any lock.
  class Call {
   public:
    Call(History& history, When needed) {
      if (C10_UNLIKELY(history.when_.load(std::memory_order_relaxed) >= needed)) begin(history);
    }
    ~Call() {
      if (C10_UNLIKELY(begun_)) current() = outer_;
    }
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

   private:
    friend class History;

    static const Call*& current();
    void begin(History& history);

    bool begun_ = false;
    const Call* outer_ = nullptr;  // A pressure callback allocates and frees in the middle of a call.
    Context context_;
  };

  explicit History(mmgp_allocator* core) : core_(core) {}

  bool enabled() const { return enabled_; }
  bool is_listening() {
    const Lock lock(mutex_);
    return enabled_ || trackers_;
  }
  void configure(bool enabled, torch_api::CreateContextFn recorder, std::size_t most_entries, When when, bool clear,
                 const std::vector<std::string>& skipped);
  void add_tracker(torch_api::AllocatorTraceTracker tracker);

  void note(Action action, std::uint64_t address, std::size_t size, mmgp_stream stream, mmgp_pool pool);
  void annotate(const std::vector<std::pair<std::string, std::string>>& metadata);

  Context context_of(std::uint64_t address);
  void copy_to(torch_api::SnapshotInfo& snapshot, int devices, bool with_traces);

 private:
  void observe();

  mmgp_allocator* const core_;
  std::atomic<bool> enabled_{false};
  std::atomic<When> when_{When::NEVER};
  std::atomic<torch_api::CreateContextFn> recorder_{nullptr};
  Mutex mutex_;  // This lock is taken under the devices' locks.
  std::unique_ptr<c10::ApproximateClockToUnixTimeConverter> clock_ MMGP_GUARDED_BY(mutex_);
  std::size_t most_entries_ MMGP_GUARDED_BY(mutex_) = 1;
  std::bitset<32> skipped_ MMGP_GUARDED_BY(mutex_);
  std::map<int, std::deque<torch_api::TraceEntry>> entries_ MMGP_GUARDED_BY(mutex_);
  std::deque<Annotation> annotations_ MMGP_GUARDED_BY(mutex_);
  // This maps each block's address to the stack of its allocation.
  std::unordered_map<std::uint64_t, Context> contexts_ MMGP_GUARDED_BY(mutex_);
  std::shared_ptr<const std::vector<torch_api::AllocatorTraceTracker>> trackers_ MMGP_GUARDED_BY(mutex_);
};

}  // namespace mmgp::binding
