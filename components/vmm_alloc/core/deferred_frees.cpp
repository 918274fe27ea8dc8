#include "components/vmm_alloc/core/deferred_frees.h"

#include <set>

namespace mmgp {

void DeferredFrees::add(Block block) {
  const auto shared = std::make_shared<Block>(std::move(block));
  for (Timeline* timeline : shared->other_streams) {
    auto queue =
        std::find_if(queues_.begin(), queues_.end(), [&](const Queue& each) { return each.timeline == timeline; });
    if (queue == queues_.end()) queue = queues_.insert(queue, {timeline, {}});
    queue->waiting.push_back({timeline->now(), shared});
    timeline->close(timeline->now());  // At once, or the block would also wait for work that is queued later.
  }
}

template <class Ready>
bool DeferredFrees::release_while(Ready ready) {
  bool released = false;
  for (auto& [timeline, waiting] : queues_) {
    for (; !waiting.empty() && ready(*timeline, waiting.front()); waiting.pop_front()) {
      if (waiting.front().block.use_count() > 1) continue;
      release_(*waiting.front().block);
      released = true;
    }
  }
  const auto done = [](const Queue& queue) { return queue.waiting.empty(); };
  queues_.erase(std::remove_if(queues_.begin(), queues_.end(), done), queues_.end());
  return released;
}

void DeferredFrees::collect() {
  for (const auto& [timeline, waiting] : queues_) {
    timeline->close(waiting.back().epoch);
    timeline->poll();
  }
  release_while([](Timeline& timeline, const Waiting& first) { return timeline.has_passed(first.epoch); });
}

bool DeferredFrees::collect_by_waiting() {
  return release_while([](Timeline& timeline, const Waiting& first) {
    return first.block->arena->timeline.wait_for(timeline, first.epoch);
  });
}

std::vector<const Block*> DeferredFrees::blocks() const {
  std::set<const Block*> all;
  for (const Queue& queue : queues_) {
    for (const Waiting& each : queue.waiting) all.insert(each.block.get());
  }
  return {all.begin(), all.end()};
}

}  // namespace mmgp
