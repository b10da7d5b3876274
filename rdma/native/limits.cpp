#include "rdma/native/limits.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <limits>
#include <optional>

#include "rdma/native/descriptor.hpp"
#include "rdma/native/fabric.hpp"

namespace rdma {
namespace {

struct CgroupFiles {
  const char *mount, *limit, *usage, *active_cache, *inactive_cache;
};
constexpr CgroupFiles kCgroupV2{"/sys/fs/cgroup", "memory.max", "memory.current", "active_file",
                                "inactive_file"};
constexpr CgroupFiles kCgroupV1{"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                "memory.usage_in_bytes", "total_active_file",
                                "total_inactive_file"};

std::string format_bytes(uint64_t bytes) {
  static constexpr const char* kUnits[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024; value /= 1024) ++unit;
  char text[32];
  std::snprintf(text, sizeof text, "%.1f %s", value, kUnits[unit]);
  return text;
}

std::optional<uint64_t> read_number(const std::string& path) {
  uint64_t value;
  if (std::ifstream(path) >> value) return value;
  return std::nullopt;
}

// From a file of "name value" lines.
std::optional<uint64_t> read_field(const std::string& path, std::string_view field) {
  std::ifstream file(path);
  std::string name;
  for (uint64_t value; file >> name >> value; file.ignore(256, '\n')) {
    if (name == field) return value;
  }
  return std::nullopt;
}

// A limit on any ancestor binds too. In a container only the top of the path exists.
void lower_to_cgroup(Headroom& room, const std::string& root, const CgroupFiles& files,
                     std::string group) {
  if (group == "/") group.clear();
  for (;; group.erase(group.rfind('/'))) {
    const std::string folder = root + files.mount + group + "/";
    const auto limit = read_number(folder + files.limit);
    if (limit && *limit < uint64_t{1} << 62) {
      const uint64_t usage = read_number(folder + files.usage).value_or(0);
      const uint64_t cache = read_field(folder + "memory.stat", files.active_cache).value_or(0) +
                             read_field(folder + "memory.stat", files.inactive_cache).value_or(0);
      const uint64_t left = *limit - std::min(*limit, usage - std::min(usage, cache));
      if (left < room.bytes) {
        room = {left,
                "the cgroup's limit of " + format_bytes(*limit) + " (" + folder + files.limit + ")",
                "Ask for more memory (`--mem` in Slurm, `--memory` in Docker)"};
      }
    }
    if (group.find('/') == std::string::npos) return;
  }
}

std::optional<uint64_t> soft_limit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur;
}

}  // namespace

Headroom memory_headroom(const std::string& root) {
  Headroom room{std::numeric_limits<uint64_t>::max(), "the host's free memory",
                "Run fewer ranks on this host"};
  const std::string meminfo = root + "/proc/meminfo";
  if (const auto available = read_field(meminfo, "MemAvailable:")) {
    room.bytes = (*available + read_field(meminfo, "SwapFree:").value_or(0)) * 1024;
  }
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    if (controllers.empty()) lower_to_cgroup(room, root, kCgroupV2, group);
    if (controllers.find("memory") != std::string::npos) {
      lower_to_cgroup(room, root, kCgroupV1, group);
    }
  }
  return room;
}

void require_memory(uint64_t bytes) {
  const Headroom room = memory_headroom();
  if (bytes <= room.bytes) return;
  throw ResourceError("need " + format_bytes(bytes) + " more of shared memory, but " + room.limit +
                      " leaves " + format_bytes(room.bytes) + ". " + room.fix +
                      ", or use smaller arrays");
}

void require_file_size(uint64_t bytes) {
  const auto limit = soft_limit(RLIMIT_FSIZE);
  if (!limit || bytes <= *limit) return;
  throw ResourceError("need " + format_bytes(bytes) +
                      " of shared memory, but the file size limit (RLIMIT_FSIZE) is " +
                      format_bytes(*limit) + ". Raise it with `ulimit -f unlimited`");
}

void throw_memory_refused(uint64_t bytes, int error) {
  throw ResourceError("need " + format_bytes(bytes) +
                      " more of shared memory, but the kernel refused (" + describe_errno(error) +
                      "). Compare CommitLimit with Committed_AS in /proc/meminfo; run fewer ranks "
                      "on this host, or use smaller arrays");
}

void throw_mapping_refused(uint64_t bytes, int error) {
  const std::string need = "need to map " + format_bytes(bytes) + " of shared memory, but ";
  if (const auto limit = soft_limit(RLIMIT_AS); limit && error == ENOMEM) {
    throw ResourceError(need + "the address space limit (RLIMIT_AS) of " + format_bytes(*limit) +
                        " has no room for it. Raise it with `ulimit -v unlimited`");
  }
  throw ResourceError(need + "the kernel refused (" + describe_errno(error) +
                      "). Use smaller or fewer arrays, or raise vm.max_map_count");
}

}  // namespace rdma
