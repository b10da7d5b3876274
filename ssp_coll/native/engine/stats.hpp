#pragma once

#include <map>
#include <string>

#include "ssp_coll/native/engine/clock.hpp"

namespace ssp {

// What `stats()` reports for one name.
struct Stats {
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
