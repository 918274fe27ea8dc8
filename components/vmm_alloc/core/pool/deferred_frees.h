// Freed blocks that other streams than their own may still be using.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "components/vmm_alloc/core/pool/block.h"

namespace mmgp {

class DeferredFrees {
 public:
  // `release` gets each block once only its own stream can be using it.
  explicit DeferredFrees(std::function<void(const Block&)> release) : release_(std::move(release)) {}

  void add(Block block);
  // Releases the blocks whose other streams are seen to have passed.
  void collect();

  bool empty() const { return queues_.empty(); }
  std::vector<const Block*> blocks() const;

 private:
  struct Waiting {
    Epoch epoch;
    std::shared_ptr<Block> block;  // Shared among the queues of its streams. The last one releases it.
  };
  struct Queue {
    Timeline* timeline;
    std::deque<Waiting> waiting;
  };

  std::function<void(const Block&)> release_;
  std::vector<Queue> queues_;  // No queue is empty.
};

}  // namespace mmgp
