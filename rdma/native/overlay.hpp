// The few peers to which a rank is joined from the start, and through which it reaches the rest.
//
// Ranks form a tree in which each has up to kChildren children. A rank and its children are a
// family, whose members all talk to each other, so a small job is one family. Between any two ranks
// there is one way from family to family, of O(log P) steps.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace rdma {

struct Overlay {
  static constexpr int64_t kChildren = 8;

  Overlay(int rank, int size) : is_complete(size <= kChildren + 1) {
    auto members = [&](int64_t head) {
      std::vector<int> others;
      if (head != rank) others.push_back(head);
      const int64_t first = head * kChildren + 1, end = std::min<int64_t>(first + kChildren, size);
      for (int64_t child = first; child < end; ++child) {
        if (child != rank) others.push_back(child);
      }
      return others;
    };
    if (rank > 0) families[0] = members(parent(rank));
    families[1] = members(rank);
  }

  static int parent(int rank) { return rank > 0 ? (rank - 1) / kChildren : -1; }

  // The first step on the way between two different ranks.
  static int next_hop(int from, int to) {
    for (; to > 0; to = parent(to)) {
      if (parent(to) == from || parent(to) == parent(from)) return to;
    }
    return parent(from);
  }

  // The family to which this rank passes on what `member` says.
  const std::vector<int>& family_without(int member) const {
    return families[std::binary_search(families[0].begin(), families[0].end(), member)];
  }

  // The other members of its parent's family, and of its own.
  std::array<std::vector<int>, 2> families;
  // Whether those are all of its peers, on every rank.
  bool is_complete;
};

}  // namespace rdma
