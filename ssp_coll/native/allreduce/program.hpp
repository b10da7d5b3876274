// One rank's part of a plan, as ssp_coll._plans builds it, and what it reduces.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "ssp_coll/native/kernels/blocks.hpp"

namespace ssp {

// An input is a peer's rank, kOwn, or -2 - i for this rank's node i.
inline constexpr int kOwn = -1;
constexpr size_t node_index(int input) { return static_cast<size_t>(-2 - input); }

struct Node {
  std::vector<int> inputs;
  std::vector<int> readers;
  bool packs = false;  // see mark_packing

  bool is_contribution() const { return !packs && inputs.size() == 1 && inputs[0] == kOwn; }
};

inline constexpr size_t kNowhere = SIZE_MAX;

// If the segment has a target, its last node is this rank's result.
struct Segment {
  size_t start;  // in x, if the rank contributes
  size_t count;
  std::vector<Node> nodes;
  size_t target;  // in the result, or kNowhere
  uint32_t twin;  // its index in the peers' programs

  bool is_result(const Node& node) const { return target != kNowhere && &node == &nodes.back(); }
  bool contributes() const {
    return std::any_of(nodes.begin(), nodes.end(), [](const Node& node) {
      return std::count(node.inputs.begin(), node.inputs.end(), kOwn) > 0;
    });
  }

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
  // At staleness 0: the last contribution of a rank that flushes does not stand.
  bool fleeting = false;
  // An exchange: each segment goes from one rank to one other, and has an array of its own.
  bool pairwise = false;
  size_t largest_block = 0;             // of an exchange, in bytes, on any rank
  std::optional<double> patience = {};  // as for Bound; `staleness` is then the ceiling
  Compression compression = Compression::none;

  // If not 0, the array is streamed, with about this many bytes of it between the ranks at a time.
  size_t in_flight = 0;

  // Pairs need credits even at staleness 0, since no step involves every rank.
  bool in_lockstep() const { return staleness == 0 && !pairwise; }

  // The type in mailboxes. It is wider for a sum that waits, or is still to be divided.
  Dtype wire_dtype() const { return mean || once ? widened(dtype) : dtype; }
};

}  // namespace ssp
