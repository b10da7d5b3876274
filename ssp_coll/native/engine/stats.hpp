#pragma once

#include <map>
#include <string>

#include "ssp_coll/native/engine/clock.hpp"

namespace ssp {

// What `stats()` reports for one name.
struct Stats {
  // A large staleness is counted by its leading bits, so that the histogram's size is bounded.
  void count_result(uint64_t staleness) {
    constexpr uint64_t kExactBelow = 1024;
    constexpr int kLeadingBits = 4;
    last_staleness = staleness;
    const int dropped =
        staleness < kExactBelow ? 0 : 64 - kLeadingBits - __builtin_clzll(staleness);
    ++staleness_histogram[staleness >> dropped << dropped];
  }

  uint64_t calls = 0;
  uint64_t bytes_sent = 0;
  uint64_t bytes_received = 0;
  uint64_t copies = 0;  // contributions that had to be copied into registered memory
  uint64_t memory_bytes = 0;
  uint64_t last_staleness = 0;
  std::map<uint64_t, uint64_t> staleness_histogram;
  std::string gpu_path;
  Nanos blocked{0};
  std::map<int, Nanos> blocked_on;
};

}  // namespace ssp
