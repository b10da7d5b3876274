// Scattered rows are asked for before they are used, so that their cache misses overlap.
#pragma once

#include <cstddef>

namespace ssp::table {

inline constexpr size_t kLookAhead = 12;  // rows

// Always inlined, as are its callers: GCC drops a call to a function that only prefetches.
[[gnu::always_inline]] inline void prefetch_row(const std::byte* row, size_t bytes) {
  // The processor follows a longer row by itself.
#pragma GCC unroll 4
  for (size_t at = 0; at < 256; at += 64) {
    if (at < bytes) __builtin_prefetch(row + at);
  }
}

}  // namespace ssp::table
