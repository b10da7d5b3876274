// What a table leaves behind when its job fails, from which a new one is made with no inc lost.
#pragma once

#include <limits>
#include <vector>

#include "ssp_coll/native/table/shard.hpp"

namespace ssp::table {

struct Leftovers {
  static constexpr uint64_t kUnsent = std::numeric_limits<uint64_t>::max();

  // An increment is in its owner's shard if its `message` is below what the owner has consumed.
  struct Label {
    uint64_t row;
    uint64_t owner;
    uint64_t message;
  };

  void add(const Shape& shape, uint64_t row, const std::byte* delta, uint64_t message = kUnsent) {
    labels.push_back({row, static_cast<uint64_t>(shape.home(row).owner), message});
    deltas.insert(deltas.end(), delta, delta + shape.delta_bytes());
  }

  // This rank's increments that no owner has confirmed.
  std::vector<Label> labels;
  std::vector<std::byte> deltas;
  // How many of each rank's messages are in this rank's shard.
  std::vector<uint64_t> consumed;
  // Null if the table was closed because every rank had released it.
  std::shared_ptr<Shard> shard;
};

}  // namespace ssp::table
