// One rank's part of a plan, as ssp_coll._plans builds it, and what it reduces.
#pragma once

#include <set>
#include <vector>

#include "ssp_coll/native/kernels/kernels.hpp"

namespace ssp {

// An input is a peer's rank, kOwn, or -2 - i for this rank's node i.
inline constexpr int kOwn = -1;
constexpr size_t node_index(int input) { return static_cast<size_t>(-2 - input); }

struct Node {
  std::vector<int> inputs;
  std::vector<int> readers;

  bool is_contribution() const { return inputs.size() == 1 && inputs[0] == kOwn; }
};

// The last node is this rank's result.
struct Segment {
  size_t start;
  size_t count;
  std::vector<Node> nodes;

  std::set<int> senders() const {
    std::set<int> peers;
    for (const Node& node : nodes) {
      for (int input : node.inputs) {
        if (input >= 0) peers.insert(input);
      }
    }
    return peers;
  }
};

using Program = std::vector<Segment>;

struct Spec {
  Dtype dtype;
  Op op;
  bool mean;
  bool once;
  uint64_t staleness;

  // The type in mailboxes. It is wider for a sum that waits, or is still to be divided.
  Dtype wire_dtype() const { return mean || once ? widened(dtype) : dtype; }
};

}  // namespace ssp
