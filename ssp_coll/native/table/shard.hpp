#pragma once

#include "ssp_coll/native/table/shape.hpp"
#include "ssp_coll/native/table/zeroed.hpp"

namespace ssp::table {

// The rows that one rank owns, in private memory. Python's view of them shares it.
struct Shard {
  Shard(const Shape& shape, int rank)
      : shape(shape), rank(rank), rows(shape.shard_rows(rank)), data_(rows * shape.row_bytes()) {
    data_.ask_for_huge_pages();
  }

  std::byte* at(uint64_t index) const { return &data_[index * shape.row_bytes()]; }

  const Shape shape;
  const int rank;
  const uint64_t rows;

 private:
  Zeroed<std::byte> data_;
};

}  // namespace ssp::table
