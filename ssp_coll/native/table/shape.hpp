// A table's dimensions, and which rank owns which row.
#pragma once

#include "ssp_coll/native/kernels/kernels.hpp"

namespace ssp::table {

// Scatters any regular pattern of numbers over 32 bits.
inline uint32_t scatter(uint64_t number) {
  number *= 0x9e3779b97f4a7c15;
  return ((number ^ number >> 32) * 0xd6e8feb86659fd93) >> 32;
}

struct RowHome {
  int owner;
  uint64_t index;  // in the owner's shard
};

// Each run of `ranks` rows gives one row to every rank, starting at a rank that looks random. So
// neither a range of hot ids nor a stride falls on one owner.
struct Shape {
  uint64_t rows;
  size_t cols;
  Dtype dtype;
  uint32_t ranks;

  bool widens() const { return delta_dtype() != dtype; }
  Dtype delta_dtype() const { return widened(dtype); }
  size_t row_bytes() const { return cols * size_of(dtype); }
  size_t delta_bytes() const { return cols * size_of(delta_dtype()); }

  RowHome home(uint64_t row) const {
    const uint64_t index = row / ranks;
    const uint32_t turned = row % ranks + first_owner(index);
    return {static_cast<int>(turned < ranks ? turned : turned - ranks), index};
  }
  uint64_t row_at(RowHome home) const {
    const uint32_t turned = home.owner + ranks - first_owner(home.index);
    return home.index * ranks + (turned < ranks ? turned : turned - ranks);
  }
  uint64_t shard_rows(int owner) const {
    return rows / ranks + (row_at({owner, rows / ranks}) < rows);
  }

 private:
  uint32_t first_owner(uint64_t index) const { return uint64_t{scatter(index)} * ranks >> 32; }
};

}  // namespace ssp::table
