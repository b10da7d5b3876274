// A rank's place in one segment's tree, read from the segment's nodes.
#pragma once

#include <stdexcept>

#include "ssp_coll/native/allreduce/program.hpp"

namespace ssp {

struct Tree {
  static constexpr int kNoParent = -1;

  // The nodes are those for staleness 0, or those above it for a pair.
  explicit Tree(const Segment& segment)
      : children(segment.nodes.back().readers), subtree(segment.nodes[0].inputs) {
    const std::vector<Node>& nodes = segment.nodes;
    if (nodes.size() == 1) return;
    if (nodes.size() > 2 || nodes[0].readers.size() != 1) {
      throw std::invalid_argument("a streamed segment must go up a tree and down again");
    }
    parent = nodes[0].readers[0];
    is_pair = nodes[1].inputs.size() == 2;
  }

  bool is_root() const { return parent == kNoParent; }

  int parent = kNoParent;
  std::vector<int> children;
  std::vector<int> subtree;  // the children and kOwn, in the order in which they are folded
  // Two ranks owe each other only their own values, so neither waits for the
  // other's. Each is then the other's parent.
  bool is_pair = false;
};

}  // namespace ssp
