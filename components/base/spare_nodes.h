#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace mmgp {

// Keeps some nodes of a standard map for reuse, so that the cached path never calls malloc.
template <class Map>
class SpareNodes {
 public:
  using Node = typename Map::node_type;

  SpareNodes() { nodes_.reserve(kMost); }

  // Returns a node with this key. Its value is whatever its last user left in it.
  Node take(const typename Map::key_type& key) {
    if (nodes_.empty()) {
      Map scratch;
      return scratch.extract(scratch.try_emplace(key).first);
    }
    Node node = std::move(nodes_.back());
    nodes_.pop_back();
    node.key() = key;
    return node;
  }

  void keep(Node node) {
    if (nodes_.size() < kMost) nodes_.push_back(std::move(node));
  }

 private:
  static constexpr std::size_t kMost = 64;
  std::vector<Node> nodes_;
};

}  // namespace mmgp
