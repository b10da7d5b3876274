// The host's limits on shared memory, checked before they can end the process with a signal.
#pragma once

#include <cstdint>
#include <string>

namespace rdma {

struct Headroom {
  uint64_t bytes;
  std::string limit;  // what sets it
  std::string fix;
};

// What the host and this process's cgroups can still give. `root` is where /proc and /sys are.
Headroom memory_headroom(const std::string& root = "");

// Each throws ResourceError with the need, the limit and the fix.
void require_memory(uint64_t bytes);
void require_file_size(uint64_t bytes);
[[noreturn]] void throw_memory_refused(uint64_t bytes, int error);
[[noreturn]] void throw_mapping_refused(uint64_t bytes, int error);

}  // namespace rdma
