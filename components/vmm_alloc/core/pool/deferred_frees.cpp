#include "components/vmm_alloc/core/pool/deferred_frees.h"

#include <set>

namespace mmgp {

void DeferredFrees::add(Block block) {
  const auto shared = std::make_shared<Block>(std::move(block));
  for (Timeline* timeline : shared->other_streams) {
    auto queue =
        std::find_if(queues_.begin(), queues_.end(), [&](const Queue& each) { return each.timeline == timeline; });
    if (queue == queues_.end()) queue = queues_.insert(queue, {timeline, {}});
    queue->waiting.push_back({timeline->now(), shared});
    timeline->close(timeline->now());  // If this came later, the block would also wait for work that is queued later.
  }
}

void DeferredFrees::collect() {
  for (auto& [timeline, waiting] : queues_) {
    timeline->close(waiting.back().epoch);
    timeline->poll();
    for (; !waiting.empty() && timeline->has_passed(waiting.front().epoch); waiting.pop_front()) {
      if (waiting.front().block.use_count() == 1) release_(*waiting.front().block);
    }
  }
  const auto done = [](const Queue& queue) { return queue.waiting.empty(); };
  queues_.erase(std::remove_if(queues_.begin(), queues_.end(), done), queues_.end());
}

std::vector<const Block*> DeferredFrees::blocks() const {
  std::set<const Block*> all;
  for (const Queue& queue : queues_) {
    for (const Waiting& each : queue.waiting) all.insert(each.block.get());
  }
  return {all.begin(), all.end()};
}

}  // namespace mmgp
