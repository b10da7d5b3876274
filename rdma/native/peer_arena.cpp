#include "rdma/native/peer_arena.hpp"

#include <sys/stat.h>

#include <algorithm>

#include "rdma/native/mapping.hpp"

namespace rdma {

std::shared_ptr<const std::byte> PeerArena::view(const RegionKey& key) {
  const std::byte* data = writable(key);
  prefault_resident(data, key.size);
  return {window_.start, data};
}

std::shared_ptr<std::byte> PeerArena::map_start(size_t bytes) {
  require_within_file(0, bytes);
  return map_shared(file_.get(), 0, bytes);
}

void PeerArena::close() {
  file_.close();
  file_bytes_ = 0;
  window_ = {};
}

void PeerArena::require_within_file(uint64_t offset, uint64_t bytes) {
  if (offset < file_bytes_ && within(offset, bytes, file_bytes_)) return;
  if (!file_) throw TransportError("cannot reach a peer's memory: the fabric is closed");
  struct stat status {};
  if (fstat(file_.get(), &status) != 0) throw_errno("read the size of a peer's shared memory");
  file_bytes_ = status.st_size;
  if (offset < file_bytes_ && within(offset, bytes, file_bytes_)) return;
  throw TransportError("a region of " + std::to_string(bytes) + " bytes at offset " +
                       std::to_string(offset) + " is outside the peer's shared memory");
}

std::byte* PeerArena::writable(const RegionKey& key) {
  require_within_file(key.arena_offset, key.size);
  if (!window_.start || key.arena_offset + key.size > window_.bytes) {
    // Views keep older windows alive. Doubling keeps them few, and their sum bounded.
    const size_t roomy = std::max<size_t>(file_bytes_, 2 * window_.bytes);
    try {
      window_ = {map_shared(file_.get(), 0, roomy), roomy};
    } catch (const ResourceError&) {
      const size_t least = std::max<size_t>(key.arena_offset + key.size, 1);
      window_ = {map_shared(file_.get(), 0, least), least};
    }
  }
  return window_.start.get() + key.arena_offset;
}

}  // namespace rdma
