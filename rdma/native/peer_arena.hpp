// The arena of another rank on this host.
#pragma once

#include "rdma/native/descriptor.hpp"
#include "rdma/native/fabric.hpp"

namespace rdma {

// It is mapped from its start, not region by region, so that mappings need no eviction when the
// peer releases a region, and their number does not grow with the number of regions.
//
// Views are mapped writable too. AMD processors then hand a line that is read over to the reader,
// where they would otherwise share it, and a 64 KiB exchange takes a third less time.
class PeerArena {
 public:
  explicit PeerArena(Descriptor file) : file_(std::move(file)) {}

  std::shared_ptr<const std::byte> view(const RegionKey& key);
  // Valid until the next call.
  std::byte* writable(const RegionKey& key);
  // A mapping of its own, for the rings.
  std::shared_ptr<std::byte> map_start(size_t bytes);
  void close();

 private:
  struct Window {
    std::shared_ptr<std::byte> start;
    size_t bytes = 0;
  };

  void require_within_file(uint64_t offset, uint64_t bytes);

  Descriptor file_;
  uint64_t file_bytes_ = 0;  // when last looked at; it cannot shrink
  Window window_;
};

}  // namespace rdma
