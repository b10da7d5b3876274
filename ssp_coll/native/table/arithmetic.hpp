// Sums of single rows. A delta of a 16-bit row is in float32.
#pragma once

#include <cstring>
#include <vector>

#include "ssp_coll/native/table/shape.hpp"

namespace ssp::table {

class RowArithmetic {
 public:
  explicit RowArithmetic(const Shape& shape)
      : shape_(shape),
        sum_(shape.delta_dtype(), shape.cols),
        wide_(shape.widens() ? shape.cols : 0) {}

  void add_deltas(void* out, const void* first, const void* second) const {
    sum_(out, first, second);
  }

  // Owners and caches both use this, so that equal rows and deltas give equal bits.
  void add(void* out, const void* row, const void* delta) {
    if (!shape_.widens()) return add_deltas(out, row, delta);
    convert(Dtype::float32, wide_.data(), shape_.dtype, row, shape_.cols);
    add_deltas(wide_.data(), wide_.data(), delta);
    assign(out, wide_.data());
  }

  void assign(void* row, const void* delta) const {
    if (shape_.widens()) return convert(shape_.dtype, row, Dtype::float32, delta, shape_.cols);
    std::memcpy(row, delta, shape_.row_bytes());
  }

 private:
  const Shape shape_;
  const PairSum sum_;
  std::vector<float> wide_;
};

}  // namespace ssp::table
