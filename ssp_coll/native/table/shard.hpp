#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "ssp_coll/native/table/shape.hpp"
#include "ssp_coll/native/table/zeroed.hpp"

namespace ssp::table {

// The rows that one rank owns, in private memory. Python's view of them shares it.
struct Shard {
  Shard(const Shape& shape, int rank)
      : shape(shape), rank(rank), rows(shape.shard_rows(rank)), data_(rows * shape.row_bytes()) {
    ask_for_huge_pages();
  }

  std::byte* at(uint64_t index) const { return &data_[index * shape.row_bytes()]; }

  // Scattered rows are asked for this many ahead, so that their cache misses overlap.
  static constexpr size_t kLookAhead = 8;
  void prefetch(uint64_t index) const {
    const size_t bytes = std::min<size_t>(shape.row_bytes(), 256);
    for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch(at(index) + line);
  }

  const Shape shape;
  const int rank;
  const uint64_t rows;

 private:
  // Without them, nearly every row of a large shard also misses the TLB. A refusal is harmless.
  void ask_for_huge_pages() {
    const size_t bytes = rows * shape.row_bytes();
    const size_t skipped = -reinterpret_cast<uintptr_t>(at(0)) % getpagesize();
    if (bytes >= 4 << 20) madvise(at(0) + skipped, bytes - skipped, MADV_HUGEPAGE);
  }

  Zeroed<std::byte> data_;
};

}  // namespace ssp::table
